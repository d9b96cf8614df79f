import subprocess

from flash_attn._dispatch import library
from flash_attn._kernels.toolkits import find_host_compiler
from tools.build_support.wheel_check import unstable_symbols


def test_the_library_needs_only_the_stable_abi():
    assert unstable_symbols(library.PATH) == []


def test_the_check_sees_a_cxx_symbol_of_torch_and_the_python_api(tmp_path):
    source = """
    namespace at { int get_num_threads(); }
    extern "C" int Py_IsInitialized(), aoti_torch_dtype_float32();
    int use() { return at::get_num_threads() + Py_IsInitialized() + aoti_torch_dtype_float32(); }
    """
    command = [*find_host_compiler(), "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "unstable.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert sorted(unstable_symbols(tmp_path / "unstable.so")) == ["Py_IsInitialized", "_ZN2at15get_num_threadsEv"]
