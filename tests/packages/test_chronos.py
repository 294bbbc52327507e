import copy

import torch
from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model

from ..support.models import assert_same_maps
from ..support.oracle import assert_close


def test_chronos_2_from_a_config_has_lazy_maps():
    forecast = {
        "context_length": 64,
        "output_patch_size": 4,
        "input_patch_size": 4,
        "input_patch_stride": 4,
        "quantiles": [0.5],
    }
    config = Chronos2CoreConfig(
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=2,
        num_heads=2,
        initializer_factor=1,
        chronos_config=forecast | {"use_reg_token": True},
    )
    model, eager = (
        Chronos2Model._from_config(copy.deepcopy(config), attn_implementation=n) for n in ("flash_scores", "eager")
    )
    model.load_state_dict(eager.state_dict())
    series = torch.randn(3, 64)
    ours, theirs = (each.eval()(series, output_attentions=True) for each in (model, eager))
    assert_close(ours.quantile_preds, theirs.quantile_preds, 1e-4)
    for name in ("enc_time_self_attn_weights", "enc_group_self_attn_weights"):
        assert_same_maps(ours[name], theirs[name], tolerance=1e-4)
