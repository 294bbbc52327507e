import copy
import dataclasses
import json
import pickle

import pytest

from hf_attn_scores.analysis.tracing import Source

SOURCE = Source("Two cats.", 3, 12, 0.5, document=0, effect=1.5)
FIELDS = {"text": "Two cats.", "start": 3, "end": 12, "score": 0.5, "document": 0, "page": None, "effect": 1.5}
FIELDS |= {"box": None, "place": None, "through": ()}


def test_a_source_is_a_dataclass_and_a_tuple_of_four():
    assert dataclasses.asdict(SOURCE) == FIELDS
    assert tuple(SOURCE) == SOURCE == ("Two cats.", 3, 12, 0.5) and hash(SOURCE) == hash(tuple(SOURCE))
    assert json.dumps(SOURCE) == '["Two cats.", 3, 12, 0.5]'
    assert repr(SOURCE) == "Source(text='Two cats.', start=3, end=12, score=0.5, document=0, effect=1.5)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        SOURCE.page = 2


@pytest.mark.parametrize("replace", [dataclasses.replace, Source._replace])
def test_replacing_a_field_keeps_the_others(replace):
    assert dataclasses.asdict(replace(SOURCE, score=0.25, page=2)) == FIELDS | {"score": 0.25, "page": 2}


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_copy_keeps_every_field(protocol):
    assert dataclasses.asdict(copy.deepcopy(pickle.loads(pickle.dumps(SOURCE, protocol)))) == FIELDS


@pytest.mark.parametrize("name", ["colour", "count"])
def test_an_unknown_field_is_named(name):
    with pytest.raises(TypeError, match=f"no field '{name}'"):
        SOURCE._replace(**{name: 1})
