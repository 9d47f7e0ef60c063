"""Time jieba and LAC on whichever `paddle` is importable, in processor time on one thread.

OMP_NUM_THREADS=1 lodflow run benchmarks/jieba_lac.py
OMP_NUM_THREADS=1 PYTHON_WITH_PADDLE benchmarks/jieba_lac.py
"""

import time

import jieba.posseg
import paddle  # noqa: F401  (without it, enable_paddle would run pip)
from LAC import LAC

CLAUSES = [
    "今天下午北京下了一场大雨",
    "研究人员在图书馆里整理了三百多份手稿",
    "这家公司计划明年在上海开设新的工厂",
    "孩子们放学以后去公园踢足球",
    "火车晚点了二十分钟",
]
SENTENCES = [f"{first}。{second}。" for first in CLAUSES for second in CLAUSES]


def milliseconds_a_sentence(run, batched=False):
    times = []
    for _ in range(20):
        start = time.process_time()
        for texts in [list(SENTENCES)] if batched else SENTENCES:
            run(texts)
        times.append(time.process_time() - start)
    return 1000 * min(times) / len(SENTENCES)


def main():
    LAC(mode="lac").run(SENTENCES[0])
    print(f"from start to LAC's first result: {time.process_time():.1f} s")
    jieba.setLogLevel("ERROR")
    jieba.enable_paddle()
    alone = milliseconds_a_sentence(lambda text: jieba.posseg.lcut(text, use_paddle=True))
    print(f"jieba: {alone:.2f} ms a sentence")
    for mode in "seg", "lac", "rank":
        run = LAC(mode=mode).run
        alone, batched = milliseconds_a_sentence(run), milliseconds_a_sentence(run, batched=True)
        print(
            f"LAC {mode}: {alone:.2f} ms a sentence, {batched:.2f} in a batch of {len(SENTENCES)}"
        )


if __name__ == "__main__":
    main()
