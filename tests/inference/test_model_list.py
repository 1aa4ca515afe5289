"""`uhdm models`."""

import json

from uhdm_tools.models.registry import VARIANTS


def test_models_lists_every_registered_network(uhdm):
    models = {model["name"]: model for model in json.loads(uhdm("models", "--json").stdout)["models"]}
    assert models.keys() == VARIANTS.keys()
    assert (models["dmcnn"]["parameter_count"], models["dmcnn"]["training_defaults"]["loss"]) == (1_425_839, "l1")
    lines = [line.split() for line in uhdm("models").stdout.splitlines()]
    assert ["dmcnn-sam", "4,335,551", "parameters", "sam=true"] in lines
