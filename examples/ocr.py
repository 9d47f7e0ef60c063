"""Read lines of text from images, with a model written for Paddle Fluid.

Convolutions and a bidirectional GRU encode a line's columns, and a GRU decoder attends to them.
It trains on random text that it renders itself, and reads by beam search in a While loop.
"""

from __future__ import annotations

import argparse
import string
import time
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import lodflow as lf
from lodflow import fluid
from lodflow.fluid import layers

ALPHABET = string.ascii_lowercase + string.digits
START, END, FIRST_LETTER = 0, 1, 2
CLASSES = FIRST_LETTER + len(ALPHABET)
HEIGHT, SHRINK = 16, 4  # of a line, in pixels; and how much the convolutions shrink it
HIDDEN, BATCH = 64, 32
NEW_LINES = ["lodflow", "fluid185", "0ctopus", "quiz42"]


class Printer:
    """Renders text with uneven sizes, spacing and ink, and with noise."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.fonts = [self._glyphs(ImageFont.load_default(size)) for size in (11, 12, 13)]

    @staticmethod
    def _glyphs(font) -> dict[str, np.ndarray]:
        glyphs = {}
        for letter in ALPHABET:
            image = Image.new("L", (round(font.getlength(letter)), HEIGHT))
            ImageDraw.Draw(image).text((0, -1), letter, 255, font)
            glyphs[letter] = np.asarray(image, "float32") / 255
        return glyphs

    def render(self, text: str) -> np.ndarray:
        """[HEIGHT, width], from 0 for paper to about 1 for ink."""
        font, parts = self.fonts[self.random.integers(len(self.fonts))], []
        for letter, gap in zip(text, self.random.integers(3, size=len(text)), strict=True):
            parts += np.zeros((HEIGHT, gap), "float32"), font[letter]
        line = np.hstack([*parts, np.zeros((HEIGHT, 2 * SHRINK), "float32")])
        line = np.roll(line, (self.random.integers(-1, 2), self.random.integers(SHRINK)), (0, 1))
        noise = self.random.standard_normal(line.shape, "float32")
        return line * self.random.uniform(0.6, 1) + 0.1 * noise

    def texts(self, count: int, longest: int) -> list[str]:
        lengths = self.random.integers(1, longest + 1, count)
        return [
            "".join(ALPHABET[at] for at in self.random.integers(len(ALPHABET), size=n))
            for n in lengths
        ]

    def feed(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """The lines, filled up to one width, and each one's own width after the convolutions."""
        lines = [self.render(text) for text in texts]
        images = np.zeros((len(lines), 1, HEIGHT, max(x.shape[1] for x in lines)), "float32")
        for image, line in zip(images, lines, strict=True):
            image[0, :, : line.shape[1]] = line
        widths = np.array([line.shape[1] // SHRINK for line in lines], "int64")
        return {"images": images, "widths": widths}


def dense(x, size, name, act=None, bias=True):
    """Weights are named, so that the two programs share them."""
    return layers.fc(x, size, act=act, param_attr=f"{name}.w", bias_attr=bias and f"{name}.b")


def encode(is_test: bool):
    """A vector for each column of each line, its key for attention, and the first state."""
    maps = fluid.data("images", [None, 1, HEIGHT, None])
    widths = fluid.data("widths", [None], "int64")
    for name, filters in (("conv1", 12), ("conv2", 24)):
        maps = layers.conv2d(maps, filters, 3, padding=1, param_attr=f"{name}.w", bias_attr=False)
        maps = layers.batch_norm(
            layers.pool2d(maps, 2, "max", 2),
            act="relu",
            is_test=is_test,
            param_attr=f"{name}.scale",
            bias_attr=f"{name}.shift",
            moving_mean_name=f"{name}.mean",
            moving_variance_name=f"{name}.variance",
        )
    columns = layers.reshape(
        layers.transpose(maps, [0, 3, 1, 2]), [0, 0, filters * HEIGHT // SHRINK]
    )
    columns = layers.sequence_unpad(columns, widths)
    ahead, back = (
        layers.dynamic_gru(
            dense(columns, 3 * HIDDEN, f"{name}.gates", bias=False),
            HIDDEN,
            param_attr=f"{name}.w",
            bias_attr=f"{name}.b",
            is_reverse=name == "back",
        )
        for name in ("ahead", "back")
    )
    memory = layers.concat([ahead, back], axis=1)
    first_state = dense(layers.sequence_first_step(back), HIDDEN, "first_state", "tanh")
    return memory, dense(memory, HIDDEN, "keys"), first_state


def embed(ids):
    return layers.embedding(ids, [CLASSES, 32], param_attr="letters")


def advance(state, letter, memory, keys):
    """One step of the decoder: its next state, and what it has seen in the line."""
    query = layers.sequence_expand_as(dense(state, HIDDEN, "query", bias=False), keys)
    weights = layers.sequence_softmax(dense(layers.tanh(keys + query), 1, "energy", bias=False))
    seen = layers.sequence_pool(layers.elementwise_mul(memory, weights, axis=0), "sum")
    gates = dense(layers.concat([seen, letter], axis=1), 3 * HIDDEN, "decoder.gates", bias=False)
    state, _, _ = layers.gru_unit(gates, state, 3 * HIDDEN, "decoder.w", "decoder.b")
    return state, seen


def score(state, seen):
    return dense(layers.concat([state, seen], axis=1), CLASSES, "scores")


def build_training(steps: int):
    """Returns the decoder's loss."""
    memory, keys, first_state = encode(is_test=False)
    previous = fluid.data("previous", [None, 1], "int64", lod_level=1)
    following = fluid.data("following", [None, 1], "int64", lod_level=1)
    letters = embed(previous)
    decoder = layers.DynamicRNN()
    with decoder.block():
        letter = decoder.step_input(letters)
        state = decoder.memory(first_state, need_reorder=True)
        new_state, seen = advance(
            state, letter, decoder.static_input(memory), decoder.static_input(keys)
        )
        decoder.update_memory(state, new_state)
        decoder.output(new_state, seen)
    loss = layers.mean(layers.softmax_with_cross_entropy(score(*decoder()), following))
    rate = layers.polynomial_decay(0.01, steps, 0.0)
    clip = fluid.clip.GradientClipByGlobalNorm(1.0)
    fluid.optimizer.Adam(rate, grad_clip=clip).minimize(loss)
    return loss


def build_reading(beam_size: int, most_steps: int):
    """Returns the ids of each line's hypotheses, best first."""
    memory, keys, first_state = encode(is_test=True)
    start_ids = fluid.data("start_ids", [None, 1], "int64", lod_level=2)
    start_scores = fluid.data("start_scores", [None, 1], lod_level=2)
    step, limit = (layers.fill_constant([1], "int64", value) for value in (0, most_steps))
    arrays = [
        layers.array_write(x, step) for x in (start_ids, start_scores, first_state, memory, keys)
    ]
    goes_on = layers.less_than(step, limit)
    with layers.While(goes_on).block():
        ids, scores, state, memory, keys = (layers.array_read(array, step) for array in arrays)
        state, seen = advance(state, embed(ids), memory, keys)
        totals = layers.elementwise_add(
            layers.log(layers.softmax(score(state, seen))), scores, axis=0
        )
        ids, scores, parents = layers.beam_search(
            *(ids, scores, None, layers.lod_reset(totals, scores), beam_size, END),
            return_parent_idx=True,
        )
        # Each survivor takes its parent's state, and a copy of its parent's columns.
        copies = (layers.sequence_expand(x, ids) for x in (memory, keys))
        carried = ids, scores, layers.gather(state, parents), *copies
        layers.increment(step)
        for value, array in zip(carried, arrays, strict=True):
            layers.array_write(value, step, array)
        has_prefixes = layers.logical_not(layers.is_empty(ids))
        layers.logical_and(layers.less_than(step, limit), has_prefixes, out=goes_on)
    return layers.beam_search_decode(arrays[0], arrays[1], beam_size, END)[0]


def train(executor, program, loss, printer: Printer, steps: int, longest: int) -> None:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(highlight=False)) as progress:
        task, losses = progress.add_task("training", total=steps), []
        for step in range(1, steps + 1):
            # Start with short lines, on which attention learns the alignment more easily.
            texts = printer.texts(BATCH, min(longest, 3 + 4 * longest * step // steps))
            labels = [[FIRST_LETTER + ALPHABET.index(letter) for letter in text] for text in texts]
            feed, lengths = printer.feed(texts), [[len(text) + 1 for text in texts]]
            for name, rows in (
                ("previous", [[START, *label] for label in labels]),
                ("following", [[*label, END] for label in labels]),
            ):
                feed[name] = fluid.create_lod_tensor(rows, lengths, executor.place)
            losses.append(executor.run(program, feed, [loss])[0].item())
            progress.update(task, advance=1, description=f"loss {np.mean(losses[-50:]):.3f}")
            if step % 250 == 0:
                progress.print(f"step {step}/{steps}: loss {np.mean(losses[-50:]):.3f}")


def read(executor, program, hypotheses, printer: Printer, texts: Sequence[str]) -> list[str]:
    """Render `texts`, and return what the model reads there."""
    feed, one_each = printer.feed(texts), [[1] * len(texts)] * 2
    for name, start in (("start_ids", np.int64(START)), ("start_scores", np.float32(0))):
        feed[name] = fluid.create_lod_tensor(
            np.full((len(texts), 1), start), one_each, executor.place
        )
    (found,) = executor.run(program, feed, [hypotheses], return_numpy=False)
    (by_line, edges), ids = found.lod(), np.array(found)
    best = (ids[edges[first] : edges[first + 1]] for first in by_line[:-1])
    return [
        "".join(ALPHABET[at - FIRST_LETTER] for at in row if at >= FIRST_LETTER) for row in best
    ]


def error_rates(guesses: Sequence[str], texts: Sequence[str]) -> tuple[float, float]:
    """The edits for each character, and the share of lines with any."""
    ours, theirs = (
        [np.array([*map(ord, text)], int) for text in each] for each in (guesses, texts)
    )
    edits = lf.ops.edit_distance(ours, theirs).numpy()
    return edits.sum() / sum(map(len, texts)), np.mean(edits > 0)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def printable(text: str) -> str:
    if not text or set(text.lower()) - set(ALPHABET):
        raise argparse.ArgumentTypeError(f"{text!r} is not made of a-z and 0-9")
    return text.lower()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "lines", nargs="*", type=printable, default=NEW_LINES, help="text to render and read back"
    )
    parser.add_argument("--backend", help="a name from `lodflow backends`")
    parser.add_argument("--steps", type=positive, default=3000, help="default: %(default)s")
    parser.add_argument(
        "--longest", type=positive, default=10, help="characters in a line; default: %(default)s"
    )
    parser.add_argument("--beam", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments, started = parse_arguments(argv), time.perf_counter()
    if arguments.backend:
        lf.set_backend(arguments.backend)
    lf.seed(arguments.seed)
    startup, training, reading = fluid.Program(), fluid.Program(), fluid.Program()
    with fluid.program_guard(training, startup):
        loss = build_training(arguments.steps)
    with fluid.program_guard(reading, fluid.Program()):
        longest = max(arguments.longest, *map(len, arguments.lines))
        hypotheses = build_reading(arguments.beam, 2 * longest + 1)

    executor, printer = fluid.Executor(fluid.CPUPlace()), Printer(arguments.seed)
    with fluid.scope_guard(fluid.Scope()):
        executor.run(startup)
        train(executor, training, loss, printer, arguments.steps, arguments.longest)
        texts = [*printer.texts(1000, arguments.longest), *arguments.lines]
        guesses = [
            guess
            for first in range(0, len(texts), 128)
            for guess in read(executor, reading, hypotheses, printer, texts[first : first + 128])
        ]
    character_error, line_error = error_rates(guesses[:1000], texts[:1000])
    print(f"1,000 new lines: character error {character_error:.2%}, line error {line_error:.2%}")
    for text, guess in zip(texts[1000:], guesses[1000:], strict=True):
        print(f"  {text:<14} read as {guess}")
    print(f"Done in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
