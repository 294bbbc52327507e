"""Two random images or sounds, in the layouts that a model's signature and config suggest."""

import torch

_FRAMES, _SAMPLES = 40, 8000


def _setting(configs, *names, default=None):
    value = next((v for config in configs for name in names if (v := getattr(config, name, None))), default)
    return value[0] if isinstance(value, list | tuple) else value


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _each(*values):
    return torch.tensor([values] * 2)


def _image_layouts(config, names):
    configs = (getattr(config, "vision_config", None), getattr(config, "encoder", None), config)
    patch = _setting(configs, "patch_size", "spatial_patch_size", default=16)
    side, cells = _setting(configs, "image_size", default=4 * patch), 3 * patch * patch
    image = torch.randn(2, 3, side, side)
    if "image_grid_thw" in names:  # the patches of all images, one after another
        grid = {"image_grid_thw": _each(1, 4, 4), "image_merge_sizes": 2 * _ones(2)}
        frames = _setting(configs, "temporal_patch_size", default=1)
        for shape in ((32, cells * frames), (32, 3, patch, patch), (32, cells)):
            yield {"pixel_values": torch.randn(shape), **grid}
    elif "spatial_shapes" in names:
        shapes = {"spatial_shapes": _each(4, 4), "pixel_attention_mask": _ones(2, 16)}
        yield {"pixel_values": torch.randn(2, 16, cells), **shapes}
    elif "image_position_ids" in names:
        positions = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(2, 1, 1)
        for width in (cells, 9 * cells):
            yield {"pixel_values": torch.rand(2, 36, width), "image_position_ids": positions}
    elif "target_sizes" in names:
        yield {"pixel_values": torch.randn(1, 3, patch, 128 * patch), "target_sizes": _each(8, 8).int()}
    elif "flattened_patches" in names:  # each begins with its row and column
        positions = torch.cartesian_prod(torch.arange(1, 5), torch.arange(1, 5)).repeat(2, 1, 1)
        width = _setting(configs, "patch_embed_hidden_size")
        yield {"flattened_patches": torch.cat([positions, torch.randn(2, 16, width)], 2)}
    elif "aspect_ratio_ids" in names:  # of its two tiles, the first image uses one
        tiles = {"aspect_ratio_ids": torch.tensor([[1], [2]]), "aspect_ratio_mask": torch.tensor([[[1, 0]], [[1, 1]]])}
        yield {"pixel_values": torch.randn(2, 1, 2, 3, side, side), **tiles}
    elif hasattr(config, "image_grid_pinpoints"):  # an overview and two tiles
        yield {"pixel_values": torch.randn(2, 3, 3, side, side), "image_sizes": _each(side, 2 * side)}
    elif (frames := _setting(configs, "num_frames", "frames_per_clip")) and "pixel_values_images" not in names:
        video = torch.randn(2, frames, 3, side, side)
        yield {"pixel_values": video, "pixel_values_videos": video}
    else:
        for pixels in (image, image[:, None]):
            yield {"pixel_values_images" if "pixel_values_images" in names else "pixel_values": pixels}
        yield {"pixel_values": image, "image_sizes": _each(side, side)}
        yield {"pixel_values" if "pixel_values" in names else "image_patches": torch.randn(2, 4, cells)}


def _audio_layouts(config, names):
    configs = [getattr(config, name, None) for name in ("audio_config", "encoder_config", "encoder")] + [config]
    bins = _setting(configs, "num_mel_bins", "feature_projection_input_dim", "input_dim", "input_feat_per_channel")
    frames = 2 * _setting(configs, "max_source_positions", "n_window", default=_FRAMES // 2)
    if bins:
        features = torch.randn(2, bins, frames)
        masks = dict.fromkeys(("input_features_mask", "feature_attention_mask"), _ones(2, frames))
        name = "input_features" if "input_features" in names else "input_values"
        yield from ({name: features, **masks}, {name: features.mT}, {name: features.mT, **masks})
    for samples in (torch.randn(2, _SAMPLES), torch.randn(2, 1, _SAMPLES)):
        yield {"input_values": samples, "padding_mask": _ones(2, _SAMPLES)}


def layouts(kind, config, names):
    """The likeliest first. `names` are the parameters of the model's `forward`."""
    torch.manual_seed(2)
    for layout in (_audio_layouts if kind == "audio" else _image_layouts)(config, names):
        yield {name: value for name, value in layout.items() if name in names}
