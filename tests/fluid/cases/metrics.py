"""Metrics and evaluators that add up results over batches."""

import numpy as np


def numbered(steps):
    """The feeds of every step and place, by name."""
    return {
        "%d_%d_%s" % (step, place, name): value
        for step, feeds in enumerate(steps)
        for place, feed in enumerate(feeds)
        for name, value in (feed.items() if isinstance(feed, dict) else enumerate(feed))
    }


def evaluated(t, make):
    tags, labels = (t.layers.data(name, [1], dtype="int64", lod_level=1) for name in "xy")
    evaluator, results = make(tags, labels), []
    feeder = t.fluid.DataFeeder([tags, labels], t.place)
    t.start()
    for batches in (3, 1):
        evaluator.reset(t.exe)
        for _ in range(batches):
            same = t.ints(4, 3, low=1)
            feed = feeder.feed([(t.ints(5, 6), t.ints(4, 6, low=1)), (same, same)])
            results.append([t.exe.run(feed=feed, fetch_list=evaluator.metrics)])
        results.append([evaluator.eval(t.exe)])
    return dict(numbered(results), names=[state.name for state in evaluator.states])


def case_metrics(t):
    M = t.fluid.metrics
    accuracy, precision, recall, auc = M.Accuracy(), M.Precision(), M.Recall(), M.Auc("auc")
    for rows in 8, 12:
        scores, labels = t.rand(rows, 1, low=0.0), t.ints(2, rows, 1)
        accuracy.update(float(scores[0, 0]), rows)
        precision.update(scores, labels)
        recall.update(scores, labels)
        auc.update(np.hstack([1 - scores, scores]), labels)
    chunks, distance = M.ChunkEvaluator(), M.EditDistance("distance")
    chunks.update(10, 8, 6)
    distance.update(np.array([[0.0], [3.0], [1.0]], "float32"), 3)
    return dict(
        values=[float(m.eval()) for m in (accuracy, precision, recall, auc)],
        chunks=[float(v) for v in chunks.eval()],
        distance=[float(v) for v in distance.eval()],
    )


def case_metrics_reset_and_combine(t):
    metrics = t.fluid.metrics
    both, auc = metrics.CompositeMetric(), metrics.Auc("auc", num_thresholds=7)
    precision, accuracy = metrics.Precision("p"), metrics.Accuracy()
    both.add_metric(precision)
    both.add_metric(metrics.Recall())
    scores, labels = t.rand(40, 1, low=0.0, high=1.7), t.ints(2, 40, 1)
    both.update(scores / 1.2, labels)
    auc.update(np.hstack([1 - scores / 1.7, scores / 1.7]), labels)
    accuracy.update(0.9, 5)
    accuracy.reset()
    accuracy.update(np.array([0.5]), 2)
    accuracy.update(np.array([0.25]), np.array([6]))
    mean = t.fluid.average.WeightedAverage()
    mean.add(np.array([1.0, 2.0]), 2)
    mean.add(3, 1)
    states = precision.get_config()["states"]
    return dict(
        values=[*both.eval(), auc.eval()],
        accuracy=np.asarray(accuracy.eval()),
        mean=mean.eval(),
        counts=[states["tp"], states["fp"]],
        empty=[float(x) for x in metrics.ChunkEvaluator().eval()],
    )


def case_edit_distance_evaluator(t):
    return evaluated(t, lambda x, y: t.fluid.evaluator.EditDistance(x, y, ignored_tokens=[0]))


def case_chunk_evaluator(t):
    return evaluated(t, lambda x, y: t.fluid.evaluator.ChunkEvaluator(x, y, "IOB", 2))
