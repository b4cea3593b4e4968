"""What the frames of a call stack mean. A stack is text: outermost frame first, split by `;`."""

import re

_LIBRARY_FRAME = re.compile(
    r"^<built-in|^Python GC|^nn\.Module: |(^|/)torch(inductor_[^/]*)?/|(^|/)(threading|runpy)\.py"
)
_WEIGHTS_FRAME = re.compile(r"nn.modules.\w+\.py\(\d+\): (_apply|__init__|_load_from_state_dict)")


def is_library_frame(frame: str) -> bool:
    """Whether the frame is Python's or PyTorch's own, rather than the user's."""
    return bool(_LIBRARY_FRAME.search(frame))


def creates_weights(stack: str) -> bool:
    """Whether the stack constructs a module, moves it to a device or loads its state."""
    return bool(_WEIGHTS_FRAME.search(stack))


def module_name(frame: str) -> str:
    """The name in a module's frame: `Linear_0` for `nn.Module: Linear_0`."""
    return frame.split(": ", 1)[-1]


def source_line(stack: str) -> str:
    """The innermost frame of the user's own code, or else the innermost of all."""
    frames = stack.split(";")[::-1]
    return next((frame for frame in frames if not is_library_frame(frame)), frames[0])


def short_stack(stack: str) -> str:
    """The three innermost frames of the user's own code, innermost first and without folders."""
    frames = stack.split(";")[::-1]
    user_frames = [frame for frame in frames if not is_library_frame(frame)] or frames
    return " < ".join(re.sub(r"^[^(]*[/\\]", "", frame) for frame in user_frames[:3])
