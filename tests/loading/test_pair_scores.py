from uhdm_tools.core.errors import UserError
from uhdm_tools.loading.pair_scores import ScoredPair, iter_pair_scores

PREDICTORS = {"identity": lambda pair, moire: moire, "negative": lambda pair, moire: 255 - moire}
METRICS = {"blue_error": lambda prediction, gt: int(gt[0, 0, 2]) - int(prediction[0, 0, 2])}


def test_each_predictor_is_scored_in_pair_order(coordinate_pairs):
    assert list(iter_pair_scores(coordinate_pairs, PREDICTORS, METRICS, thread_count=2)) == [
        (pair, ScoredPair({"identity": {"blue_error": 255 - 2 * index}, "negative": {"blue_error": 0}}, (20, 19)))
        for index, pair in enumerate(coordinate_pairs)
    ]


def test_unreadable_pair_yields_its_error_and_iteration_continues(coordinate_pairs):
    coordinate_pairs[1].gt.write_bytes(b"corrupt")
    results = dict(iter_pair_scores(coordinate_pairs, PREDICTORS, METRICS, thread_count=1))
    assert list(results) == coordinate_pairs
    assert [pair.name for pair, result in results.items() if isinstance(result, UserError)] == ["1"]
