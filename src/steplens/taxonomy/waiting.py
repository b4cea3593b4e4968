"""Which host spans stand still while a collective runs on the CPU."""

import re

# The spans of `torch.distributed`'s CPU backends.
BACKEND_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):\w")
# Ops that do nothing but wait.
WAIT_OP = re.compile(r"_?c10d\w*::(wait|monitored_barrier)")
# Ops that hand a collective to its backend, and may stay for the result.
COLLECTIVE_OP = re.compile(r"_?c10d\w*::|record_param_comms")
# Ops that compute in their own time. Compiled code waits in a `wait_tensor` of its own.
COMPUTING_OP = re.compile(
    r"(aten|prims|mkldnn|mkl|onednn|quantized|fbgemm|torchvision|torchao|inductor)::"
    r"|cpp_fused|graph_\d+_cpp|triton_|(Torch-)?Compiled|## Call Compiled|\w+Backward\d+$"
)
# An op of any library's. With nothing inside it, it is a native kernel.
LIBRARY_OP = re.compile(r"(?!autograd::|torch::|FSDP::)\w+::")
