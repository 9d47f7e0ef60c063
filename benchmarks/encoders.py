"""all-MiniLM-L6-v2 from text to vectors, beside PyTorch and the inference engines.

    pip install transformers torch onnx onnxruntime openvino nncf ctranslate2
    python benchmarks/encoders.py --threads 1

A peer sorts each call's texts by length, and gets the best of three batch sizes.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial

import numpy as np
import sample_texts
import turns

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS, WIDTH, HEADS = 256, 384, 12
BATCH_SIZES = (4, 16, 64)
FOLDER = turns.CACHE / "minilm"
SIDES = [
    *("lodflow", "torch", "onnx", "openvino", "ctranslate2"),
    *("lodflow-int8", "onnx-int8", "openvino-int8", "ctranslate2-int8"),
]


def workloads(texts):
    """Each workload is a list of calls, and each call a list of texts."""
    sizes = np.random.default_rng(0).integers(1, 24, 32)
    documents = [" ".join(texts[8 * at : 8 * at + size]) for at, size in enumerate(sizes)]
    mixed = [" ".join(texts[at : at + 1 + at % 3]) for at in range(128)]
    return {
        "queries": [texts[:256]],
        "documents": [documents],
        "requests": [mixed[at : at + 16] for at in range(0, 128, 16)],
        "single": [[text] for text in texts[:64]],
    }


def tokenizer():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    found = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    found.no_padding()
    found.enable_truncation(MAX_TOKENS)
    return lambda texts: [x.ids for x in found.encode_batch_fast(texts)]


def padded(rows):
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for at, row in enumerate(rows):
        ids[at, : len(row)] = row
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def exported():
    from huggingface_hub import hf_hub_download

    return hf_hub_download(ONNX_MODEL, "onnx/model.onnx")


def convert(engine, texts):
    """Write an engine's own files. A process of its own does this, so that it counts in no peak."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    if engine == "onnx":
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(exported(), "bert", HEADS, WIDTH).save_model_to_file(str(FOLDER / "f.onnx"))
        # Its 8-bit weights saturate without VNNI.
        options = {"per_channel": True, "reduce_range": True}
        options["extra_options"] = {"DefaultTensorType": 1}
        quantize_dynamic(FOLDER / "f.onnx", FOLDER / "int8.onnx", **options)
    elif engine == "openvino":
        import nncf
        import openvino

        rows = tokenizer()([*texts[256:], *workloads(texts[256:])["documents"][0]])
        samples, model = (
            nncf.Dataset([padded([x]) for x in rows]),
            openvino.Core().read_model(exported()),
        )
        model = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER)
        openvino.save_model(model, FOLDER / "int8.xml", compress_to_fp16=False)
    else:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(MODEL).convert(str(FOLDER / engine), force=True)
    (FOLDER / f"{engine}.done").touch()


def peer_states(engine, is_int8, threads):
    """A function from a padded batch to its last states."""
    if engine == "torch":
        import torch
        import transformers

        torch.set_grad_enabled(False)
        model = transformers.AutoModel.from_pretrained(MODEL)
        return lambda batch: model(**{k: torch.from_numpy(x) for k, x in batch.items()})[0].numpy()
    if not (FOLDER / f"{engine}.done").exists():
        subprocess.run([sys.executable, *sys.argv, "--convert", engine], check=True)
    if engine == "onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(
            FOLDER / ("int8.onnx" if is_int8 else "f.onnx"), options
        )
        return lambda batch: session.run(None, batch)[0]
    if engine == "openvino":
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        path = str(FOLDER / "int8.xml") if is_int8 else exported()
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda batch: request.infer(batch, share_outputs=True)[0]
    # Its package would import these for its converters, and they would count in its memory.
    sys.modules.update(torch=None, transformers=None)
    import ctranslate2

    precision = "int8" if is_int8 else "float32"
    encoder = ctranslate2.Encoder(
        str(FOLDER / engine), compute_type=precision, intra_threads=threads
    )

    def states(batch):
        output = encoder.forward_batch([row[row > 0].tolist() for row in batch["input_ids"]])
        return np.array(output.last_hidden_state)

    return states


def embed_padded(tokenize, states, batch_size, texts):
    rows, vectors = tokenize(texts), np.empty((len(texts), WIDTH), np.float32)
    order = np.argsort([len(row) for row in rows])
    for at in range(0, len(rows), batch_size):
        batch = padded([rows[x] for x in order[at : at + batch_size]])
        mask = batch["attention_mask"][:, None].astype(np.float32)
        vectors[order[at : at + batch_size]] = (mask @ states(batch))[:, 0]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def measure(texts, threads, side):
    engine, _, precision = side.partition("-")
    if engine == "lodflow":
        from lodflow import models

        ways = [models.Embedder(MODEL, precision=precision or "float32")] * len(BATCH_SIZES)
    else:
        states, tokenize = peer_states(engine, bool(precision), threads), tokenizer()
        ways = [partial(embed_padded, tokenize, states, size) for size in BATCH_SIZES]
    rates, vectors, small_peak = {}, [], None
    for way in ways:
        for name, calls in workloads(texts).items():
            way(calls[0][:8])
            began = time.perf_counter()
            found = np.concatenate([way(call) for call in calls])
            rates[name] = max(rates.get(name, 0), len(found) / (time.perf_counter() - began))
            vectors += [found] if small_peak is None else []
        small_peak = small_peak or turns.peak_mb()
    return {"rates": rates, "vectors": np.concatenate(vectors).tolist(), "small_peak": small_peak}


def main():
    parser = turns.parser_for(__doc__, SIDES)
    sample_texts.add_arguments(parser)
    parser.add_argument("--convert", help=argparse.SUPPRESS)
    arguments, listed = parser.parse_args(), turns.CACHE / "texts.json"
    if not arguments.turn:  # here, so that no peer's process has to hold a reader of files
        listed.parent.mkdir(parents=True, exist_ok=True)
        listed.write_text(json.dumps(sample_texts.chosen(arguments, 540)))
    texts = json.loads(listed.read_text())
    if arguments.convert:
        return convert(arguments.convert, texts)
    results, rows = turns.run(arguments, partial(measure, texts, arguments.threads)), {}
    exact = np.array(results.get("torch", next(iter(results.values())))[0]["vectors"])
    for side, rounds in results.items():
        cosines = (np.array(rounds[0]["vectors"]) * exact).sum(1)
        rows[side] = [f"{max(x['rates'][name] for x in rounds):.0f}" for name in workloads(texts)]
        rows[side].append(f"{cosines.mean():.4f}, {cosines.min():.3f}")
        rows[side].append(f"{min(x['small_peak'] for x in rounds):.0f}")
    columns = [*workloads(texts), "Cosine: mean, least", "Peak MB"]
    return turns.print_table("Texts a second", columns, rows)


if __name__ == "__main__":
    main()
