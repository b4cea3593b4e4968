"""Advice fits the trace's own framework and vendor."""

import pytest

import steplens
from steplens.taxonomy.platforms import Framework, framework_of
from tests.formats import plane
from tests.traces import findings_of, kernel, op, span, step, write

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
# Each step launches 40 kernels of 2 µs, 20 µs apart.
LAUNCHES = range(0, 2400, 20)
STEPS = range(0, 2400, 800)


@pytest.mark.parametrize(
    ("category", "call", "fix"),
    [
        ("cuda_runtime", "cudaLaunchKernel", "Use CUDA graphs or torch.compile"),
        ("cuda_runtime", "hipLaunchKernel", "Use HIP graphs or torch.compile"),
        ("xpu_runtime", "urEnqueueKernelLaunch", "Use graphs or torch.compile"),
    ],
)
def test_graphs_go_by_the_vendors_name(tmp_path, category, call, fix):
    events = [step(number, at, 800) for number, at in enumerate(STEPS)]
    for at in LAUNCHES:
        events += [op("aten::add", at, 19), kernel("add", at + 8, 2, at + 1)]
        events.append(span(call, at + 2, 4, category, {"correlation": at + 1}))
    run = steplens.open(write(tmp_path / "trace.json", events))
    assert findings_of(run)["host_bound_launches"]["fix"].startswith(fix)


def test_jax_is_not_told_to_use_pytorch(open_bytes):
    host = [("train", at, 800, {"step_num": number}) for number, at in enumerate(STEPS)]
    host += [("PjitFunction(add)", at, 19) for at in LAUNCHES]
    host += [("add", at + 2, 4, {"correlation_id": at + 1}) for at in LAUNCHES]
    work = [("add", at + 8, 2, {"correlation_id": at + 1}) for at in LAUNCHES]
    run = open_bytes(
        plane("/host:CPU", {"python": host}) + plane("/device:GPU:0", {"Stream #1": work})
    )
    assert "jax.jit" in findings_of(run)["host_bound_launches"]["fix"]


@pytest.mark.parametrize(
    ("format_", "name", "framework"),
    [
        ("nsight", "void at::native::elementwise_kernel<128>(int)", Framework.PYTORCH),
        ("nsight", "void phi::funcs::VectorizedBroadcastKernel<float>()", Framework.PADDLE),
        ("nsight", "my_kernel", Framework.UNKNOWN),
        ("xplane", "EagerExecute", Framework.TENSORFLOW),
        ("xplane-json", "jit_step_fun(123)", Framework.JAX),
    ],
)
def test_the_framework_behind_a_shared_format(format_, name, framework):
    assert framework_of(format_, [name]) == framework
