import numpy as np
import pytest

import lodflow as lf
from lodflow import metrics


@pytest.mark.parametrize(
    "tags",
    [
        "I-A I-A B-A O I-b-c I-b-c I-b-c I-A",
        "B-A I-A B-A O B-b-c I-b-c I-b-c B-A",
        "B-A E-A S-A O B-b-c I-b-c E-b-c S-A",
        "B-A L-A U-A O B-b-c I-b-c L-b-c U-A",
        "B_A I_A B_A O B_b-c I_b-c I_b-c B_A",
        "I-A E-A I-A O b-c b-c b-c E-A",
    ],
)
def test_every_scheme_gives_the_same_spans(tags):
    expected = [(0, 2, "A"), (2, 3, "A"), (4, 7, "b-c"), (7, 8, "A")]
    assert metrics.spans(tags.split()) == metrics.spans(np.array(tags.split())) == expected


def test_a_span_counts_only_if_its_ends_and_label_are_right():
    gold = [["B-A", "I-A", "B-B"], [], ["I-B", "O", "B-A"]]
    predicted = [["B-A", "B-A", "B-B"], [], ["I-B", "O", "B-B"]]
    assert metrics.span_f1(predicted, iter(gold)) == (2 / 5, 2 / 4, pytest.approx(4 / 9))
    assert metrics.span_f1([["O"]], [["O"]]).f1 == metrics.span_f1([], []).recall == 0


@pytest.mark.parametrize(
    ("predicted", "message"),
    [([], "0 sentences"), ([["O"] * 2], "2 predicted"), (["O"], "list of tags"), ([[0]], "names")],
)
def test_tags_that_do_not_pair_up_are_refused(predicted, message):
    with pytest.raises(lf.LodflowError, match=message):
        metrics.span_f1(predicted, [["O"]])
