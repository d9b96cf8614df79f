"""Writes a score function's program as the C++ record `fa::score::Function`.

What depends only on the batch, the head and the run-time values is computed once, by `prepare`, and kept in the record.
All text comes from the tables here: a program contributes only integers.
"""

from collections import Counter
from collections.abc import Iterable

from flash_attn._flex.program import BOOL, COMPARISONS, FLOAT, Program

_TYPES = ("bool", "int32_t", "int64_t", "float")
_STORED = ("uint8_t", "int32_t", "int64_t", "float", "uint8_t", "int8_t", "int16_t", "Fp16", "Bf16")
_ROUNDINGS = {"floor": "floorf({})", "ceil": "ceilf({})", "trunc": "truncf({})", "round": "rintf({})"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_BINARY = ("minimum", "maximum", "floor_divide", "trunc_divide", "left_shift", "right_shift")
_EXACT = {
    **{name: name for name in ("batch", "head", "query", "key", "channel")},
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _INFIX.items()},
    **{name: f"{name}({{}}, {{}})" for name in _BINARY},
    **{name: f"{name}f({{}})" for name in ("exp", "exp2", "log", "log2", "tanh", "sqrt", "sin", "cos", "atan", "erf")},
    **_ROUNDINGS,
    "cast": "{}",
    "where": "{} ? {} : {}",
    "neg": "-{}",
    "not": "~{}",
    "abs": "absolute({})",
    "pow": "power({}, {})",
}
# For floats that feed no comparison or rounding, where the last bits could decide a whole step.
_FAST = {
    **{name: f"fast_{name}({{}})" for name in ("exp2", "log2", "tanh", "sin", "cos")},
    "exp": "fast_exp2({} * kLog2e)",
    "log": "fast_log2({}) * kLn2",
    "div": "{} * fast_reciprocal({})",
    "pow": "fast_power({}, {})",
}
# Operations that can turn finite operands into an infinity or a NaN.
_PARTIAL = {"div", "exp", "exp2", "log", "log2", "sqrt", "pow", "load"}


class _Block:
    """The statements of a function's body, or of a loop over a vector's channels inside `outer`."""

    def __init__(self, outer: "_Block | None" = None) -> None:
        self.outer = outer
        self.lines: list[str] = []
        self.known: set[str] = set()

    @property
    def body(self) -> "_Block":
        return self.outer.body if self.outer else self

    def add_loop(self, channels: int, loop: "_Block") -> None:
        self.lines.append("#pragma unroll 1")  # A kernel already has a copy of the loop for each of a lane's scores.
        self.lines += [f"for (int32_t channel = 0; channel < {channels}; ++channel) {{", *_indented(loop.lines), "}"]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, program.nodes
        self.prepare = _Block()
        self.members: dict[str, str] = {}
        self.vectors: set[int] = set()
        self.by_score: set[int] = set()
        for index, node in enumerate(self.nodes):
            if node.op == "channel" or (node.op != "sum" and self.vectors.intersection(node.inputs)):
                self.vectors.add(index)
            if node.op in ("score", "query", "key") or self.by_score.intersection(node.inputs):
                self.by_score.add(index)
        # Only the forward pass's nodes count, so that both passes compute the same scores.
        forward = [self.nodes[index] for index in program.needed_for([program.result])]
        steps = [node for node in forward if node.op in (*COMPARISONS, *_ROUNDINGS) or node.type != FLOAT]
        self.uses = Counter([program.result, *(source for node in forward for source in node.inputs)])
        self.exact = set(program.needed_for(source for node in steps for source in node.inputs))

    def uniform(self, index: int) -> bool:
        return index not in self.by_score and index not in self.vectors

    def prepared(self, name: str, kind: str, expression: str, user: _Block) -> str:
        """A value that `prepare` computes, and keeps if the user is another function."""
        if name not in self.prepare.known:
            self.prepare.known.add(name)
            self.prepare.lines.append(f"{kind} const {name} = {expression};")
        if user.body is not self.prepare:
            self.members[name] = kind
        return name

    def value(self, index: int, user: _Block) -> str:
        node, name = self.nodes[index], f"v{index}"
        kind = _TYPES[node.type]
        if node.op == "constant":
            return f"{kind}({node.value})"
        block = self.prepare if self.uniform(index) else user if index in self.vectors else user.body
        expression = "" if name in block.known else f"static_cast<{kind}>({self.expression(index, block)})"
        if block is self.prepare:
            return self.prepared(name, kind, expression, user)
        if expression:
            block.known.add(name)
            block.lines.append(f"{kind} const {name} = {expression};")
        return name

    def expression(self, index: int, block: _Block) -> str:
        node = self.nodes[index]
        if node.op == "score":
            return f"s * {self.prepared('scale', 'float', 'inputs.scale', block)}"
        if node.op == "number":
            word = f"inputs.numbers[{node.value}]"
            return f"bit_cast<float>(int32_t({word}))" if node.type == FLOAT else word
        if node.op == "load":
            return f"read_element<{_STORED[self.program.stored[node.value]]}>({self.place(index, block, 'address')})"
        if node.op == "sum":
            loop, total = _Block(block), f"total{index}"
            loop.lines.append(f"{total} += {self.value(node.inputs[0], loop)};")
            block.lines.append(f"{_TYPES[node.type]} {total} = 0;")
            block.add_loop(node.value, loop)
            return total
        fast = node.type == FLOAT and index in self.by_score and index not in self.exact
        if fast and (product := self.as_product(index)):
            return self.times(*product, f"factor{index}", block)
        form = "!{}" if (node.op, node.type) == ("not", BOOL) else _FAST.get(node.op) if fast else None
        return (form or _EXACT[node.op]).format(*(self.value(source, block) for source in node.inputs))

    def as_product(self, index: int) -> tuple[int, str] | None:
        """The node that this one multiplies by a uniform factor, and that factor, if it is such a product."""
        op, _, inputs, _ = self.nodes[index]
        if op == "div" and self.uniform(inputs[1]):
            return inputs[0], f"1.f / {self.value(inputs[1], self.prepare)}"
        if op == "mul" and any(map(self.uniform, inputs)):
            other, factor = sorted(inputs, key=self.uniform)
            return other, self.value(factor, self.prepare)
        return None

    def times(self, index: int, factor: str, name: str, block: _Block) -> str:
        """A node times a uniform factor, which the softmax's scale joins if the node is the score."""
        if self.nodes[index].op == "score":
            return f"s * {self.prepared(name, 'float', f'inputs.scale * ({factor})', block)}"
        return f"{self.value(index, block)} * {self.prepared(name, 'float', factor, block)}"

    def in_log2_units(self, index: int, block: _Block) -> str:
        """Moves the change of units into the uniform factors of a sum's terms, where it costs nothing."""
        (op, _, inputs, _), name = self.nodes[index], f"in_log2_{index}"
        if self.uniform(index):
            return self.prepared(name, "float", f"bias_log2({self.value(index, self.prepare)})", block)
        if op == "score":
            return self.times(index, "kLog2e", name, block)
        if op in ("add", "sub", "where") and self.uses[index] == 1:
            terms = [self.in_log2_units(source, block) for source in inputs[-2:]]
            if op == "where":
                return f"({self.value(inputs[0], block)} ? {terms[0]} : {terms[1]})"
            terms[1] = f"-({terms[1]})" if op == "sub" else terms[1]
            # Fusing the score's product leaves the other term, which scores on one diagonal often share, apart.
            first, second = sorted(terms, key=lambda term: not term.startswith("s * "))
            return f"fmaf(s, {first[4:]}, {second})" if first.startswith("s * ") else f"({first} + {second})"
        if index not in self.exact and (product := self.as_product(index)):
            return self.times(product[0], f"bias_log2({product[1]})", name, block)
        return f"bias_log2({self.value(index, block)})"

    def place(self, index: int, block: _Block, what: str) -> str:
        """A load's address, or the element of the contiguous gradient. Its uniform indices are added in advance."""
        node = self.nodes[index]
        tensor, rank = f"inputs.tensors[{node.value}]", len(node.inputs)
        fixed = [f"{tensor}.data" if what == "address" else "0u"]
        moving: list[str] = []
        for axis, source in enumerate(node.inputs):
            user = self.prepare if self.uniform(source) else block
            last = self.prepared(f"last{node.value}_{axis}", "uint32_t", f"{tensor}.sizes[{axis}] - 1", user)
            term = f"bounded({self.value(source, user)}, {last})"
            if what == "address":
                kind = "uint32_t" if axis == rank - 1 else "uint64_t"
                stride = self.prepared(f"stride{node.value}_{axis}", kind, f"{tensor}.strides[{axis}]", user)
                term = f"uint64_t{{{term}}} * {stride}"
            elif axis < rank - 1:
                later = " * ".join(f"uint32_t({tensor}.sizes[{other}])" for other in range(axis + 1, rank))
                term += f" * {self.prepared(f'span{node.value}_{axis}', 'uint32_t', later, user)}"
            (fixed if self.uniform(source) else moving).append(term)
        kind = "const char*" if what == "address" else "uint32_t"
        return " + ".join([self.prepared(f"{what}{index}", kind, " + ".join(fixed), block), *moving])

    def factor(self, index: int, block: _Block) -> str:
        partial = any(map(self.is_partial, self.program.needed_for([index])))
        return ("finite_or_zero({})" if partial else "{}").format(self.value(index, block))

    def is_partial(self, index: int) -> bool:
        node = self.nodes[index]
        return node.op in _PARTIAL and not self.uniform(node.inputs[1] if node.op == "div" else index)

    def method(self, name: str, index: int | None) -> list[str]:
        block = _Block()
        result = "0.f" if index is None else (self.factor if name == "derivative" else self.in_log2_units)(index, block)
        return _function(
            f"float {name}(float s, int32_t query, int32_t key) const", [*block.lines, f"return {result};"]
        )

    def site(self, number: int, load: int, derivative: int) -> list[str]:
        """The members that on_demand/learn.h needs for one load of a learned tensor."""
        node = self.nodes[load]
        channels = [self.nodes[source].value for source in node.inputs if source in self.vectors]
        block = _Block()
        inner = _Block(block) if channels else block
        inner.lines.append(f"add({self.place(load, inner, 'element')}, g * {self.factor(derivative, inner)});")
        if channels:
            block.add_loop(channels[0], inner)
        sums = self.prepared(f"sums{node.value}", "Sums", f"inputs.tensors[{node.value}].sums", block)
        site = f"std::integral_constant<int, {number}>"
        return [
            f"FA_INLINE static constexpr bool reads_vector({site}) {{ return {int(bool(channels))}; }}",
            f"FA_INLINE Sums sums({site}) const {{ return {sums}; }}",
            "template <class Add>",
            *_function(f"void terms({site}, float g, float s, int32_t query, int32_t key, Add add) const", block.lines),
        ]


def _function(signature: str, body: Iterable[str]) -> list[str]:
    return [f"FA_INLINE {signature} {{", *_indented(body), "}"]


def function_source(program: Program, backward: bool) -> str:
    """The forward pass's source is the same whether or not the program has derivatives."""
    writer = _Writer(program)
    learned = program.learned if backward else ()
    methods = writer.method("score_log2", program.result)
    methods += writer.method("derivative", program.derivative if backward else None)
    for number, (load, derivative) in enumerate(learned):
        methods += writer.site(number, load, derivative)
    kept = [f"this->{name} = {name};" for name in writer.members]
    lines = [
        *(f"{kind} {name};" for name, kind in writer.members.items()),
        f"static constexpr int kSites = {len(learned)};",
        "FA_INLINE static Function read(const Function* address) { return read_record(address); }",
        *_function("void prepare(const Inputs& inputs, int32_t batch, int32_t head)", [*writer.prepare.lines, *kept]),
        *methods,
    ]
    record = "\n".join(["struct alignas(8) Function {", *_indented(lines), "};"])
    return f'#include "on_demand/operations.h"\n\nnamespace fa::score {{\n{record}\n}}  // namespace fa::score\n'
