"""What is known about the kernels before a call: architectures, instances, toolkits and tuning.

The build imports these modules too, before the library exists. So this file holds no code, and only `tuning` imports
from the rest of the package.
"""
