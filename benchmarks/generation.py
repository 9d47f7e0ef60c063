"""Greedy generation with SmolLM2-135M, beside transformers and CTranslate2.

    pip install transformers torch ctranslate2
    python benchmarks/generation.py --threads 1

The time runs from the prompts' text to the new text, and every prompt gets all of its tokens.
"""

import subprocess
import sys
import time
from functools import partial

import sample_texts
import turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDES = ["lodflow", "transformers", "ctranslate2", "lodflow-int8", "ctranslate2-int8"]
NEW_TOKENS = 32
CONVERTED = turns.CACHE / "smollm2"


def with_lodflow(precision, threads):
    from lodflow import models

    generator = models.Generator(MODEL, precision=precision)
    return lambda prompts, count: generator(prompts, max_new_tokens=count, min_new_tokens=count)


def with_transformers(precision, threads):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def generate(prompts, count):
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return tokenizer.batch_decode(ids[:, -count:], skip_special_tokens=True)

    return generate


def with_ctranslate2(precision, threads):
    if not (CONVERTED / "model.bin").exists():
        convert = [sys.executable, "-m", "ctranslate2.converters.transformers", "--model", MODEL]
        options = ["--output_dir", CONVERTED, "--quantization", "float32", "--force"]
        subprocess.run([*convert, *options], check=True)
    # Its package would import these for its converters, and they would count in its memory.
    sys.modules.update(torch=None, transformers=None)
    import ctranslate2
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    engine = ctranslate2.Generator(str(CONVERTED), compute_type=precision, intra_threads=threads)

    def generate(prompts, count):
        tokens = [x.tokens for x in tokenizer.encode_batch(prompts)]
        lengths = {"max_length": count, "min_length": count, "include_prompt_in_result": False}
        results = engine.generate_batch(tokens, **lengths)
        return tokenizer.decode_batch([x.sequences_ids[0][:count] for x in results])

    return generate


def measure(arguments, side):
    engine, _, precision = side.partition("-")
    texts = sample_texts.chosen(arguments, 64)
    prompts = [
        " ".join(texts[8 * at : 8 * at + size]) for at, size in enumerate([2, 1, 4, 1, 6, 1, 3, 2])
    ]
    generate = globals()[f"with_{engine}"](precision or "float32", arguments.threads)
    generate(prompts[:2], 3)
    found = {}
    for count in (1, 8):
        began = time.perf_counter()
        found["texts"] = generate(prompts[:count], NEW_TOKENS)
        found[str(count)] = count * NEW_TOKENS / (time.perf_counter() - began)
    return found


def main():
    parser = turns.parser_for(__doc__, SIDES)
    sample_texts.add_arguments(parser)
    arguments = parser.parse_args()
    results, rows = turns.run(arguments, partial(measure, arguments)), {}
    exact = results.get("transformers", next(iter(results.values())))[0]["texts"]
    for side, rounds in results.items():
        rows[side] = [f"{max(x[count] for x in rounds):.1f}" for count in "18"]
        rows[side].append(f"{sum(map(str.__eq__, rounds[0]['texts'], exact))} of 8")
        rows[side].append(f"{min(x['peak_mb'] for x in rounds):.0f}")
    turns.print_table(
        "New tokens a second", ["1 prompt", "8 prompts", "Same text", "Peak MB"], rows
    )


if __name__ == "__main__":
    main()
