"""Takes a published model through every convention and back, and has both copies write a text.

python benchmarks/conventions/pretrained.py [NAME_OR_FOLDER]
"""

import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from steplens import checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def answer(folder: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def main(model: str) -> None:
    wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
    first = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted))
    with tempfile.TemporaryDirectory() as scratch:
        last = first
        for to in ("torchtitan", "megatron", "maxtext", "hf"):
            checkpoint.convert(last, last := Path(scratch, to), to=to, sync=False)
        difference = checkpoint.diff(first, last)
        assert difference.same, difference
        text = answer(first)
        assert text == answer(last)
    print(f"{difference.compared} tensors came back bit for bit, and both copies say: {text}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
