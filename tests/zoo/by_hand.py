"""Settings that the rules of shrinking.py get wrong for a type. Dicts are merged into the shrunken ones."""

VOCABULARY = 300


def _sections(*sizes):
    """Multimodal RoPE divides a head's frequencies among time, height and width."""
    return {"text_config": {"rope_parameters": {"mrope_section": list(sizes)}}}


_RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 16, 16],
    "depths": [1] * 4,
    "out_features": ["stage4"],
}
_SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 2, "image_size": 32}
_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
_GEMMA4_TOWER = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
_FOR_SEVERAL = {
    "blip-2 instructblip": {"image_token_index": VOCABULARY - 1},
    "conditional_detr dab-detr deformable_detr detr table-transformer": {"backbone_config": _RESNET},
    "cosmos3_edge glm46v glm4v glm_ocr glmga paddleocr_vl qwen2_vl": _sections(2, 3, 3),
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": _sections(2, 3, 3) | {"vision_start_token_id": 100},
    "d_fine deimv2 pp_doclayout_v4 rt_detr rt_detr_v2": {
        "backbone_config": _RESNET | {"out_features": ["stage2", "stage3", "stage4"]}
    },
    "pp_doclayout_v3": {
        "backbone_config": _RESNET | {"out_features": ["stage1", "stage2", "stage3", "stage4"]},
        "x4_feat_dim": 8,
    },
    "donut-swin swin swinv2": _SWIN,
    "granite_speech granite_speech_plus": {"encoder_config": {"hidden_dim": 64}},
    "got_ocr2 pp_chart2table": {"vision_config": {"initializer_range": 0.02}},
    "glm4v_moe": _sections(2, 1, 1),
    "minicpm_ocr minicpmv4_6 minicpmv4_7": {"image_token_id": VOCABULARY - 1},
    "owlv2 owlvit": {"text_config": {"max_position_embeddings": 32}},
    "wav2vec2-bert wav2vec2-conformer": {"vocab_size": VOCABULARY},
}
BY_HAND = {name: settings for names, settings in _FOR_SEVERAL.items() for name in names.split()} | {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "audio-spectrogram-transformer": {"max_length": 40, "num_mel_bins": 40},
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_no_repeat_ngram_size": 0, "decoder_layers": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 64, "model_type": ""},
    },
    "deepseek_v4": {"compress_rates": {"heavily_compressed_attention": 10}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "layer_types": None},
    "dots3_note_text": {f"swa_{name}": size for name, size in _LATENT.items()},
    "ernie4_5_vl_moe": _sections(3, 3, 2),
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "mask_token_id": 1},
    "florence2": {
        "vision_config": {
            "embed_dim": [16] * 4,
            "depths": [1] * 4,
            "num_groups": [2] * 4,
            "image_size": 64,
            "window_size": 4,
        }
    },
    "gemma4": {"vision_config": _GEMMA4_TOWER | {"num_attention_heads": 4, "num_key_value_heads": 4}},
    "glmasr": {"audio_config": {"intermediate_size": 256}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4},
    "hunyuan_vl": _sections(2, 2, 2, 2),
    "idefics": {"alpha_initializer": "ones", "use_resampler": True},
    "instructblipvideo": {"video_token_index": VOCABULARY - 1},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    "llama4": {"vision_config": {"intermediate_size": 256, "projector_input_dim": 64, "projector_output_dim": 64}},
    "mllama": {
        "text_config": {"cross_attention_layers": [1], "num_hidden_layers": 3},
        "vision_config": {
            "max_num_tiles": 2,
            "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]],
            "intermediate_layers_indices": [0],
            "vision_output_dim": 128,
        },
    },
    "qwen2_5_vl": _sections(2, 3, 3) | {"vision_config": {"fullatt_block_indexes": [1], "window_size": 28}},
    "qwen3_asr": {"audio_config": {"downsample_hidden_size": 8}},
    "t5": {"decoder_start_token_id": 0},
    "videoprism": {"vision_config": {"image_size": 54}},
    "videoprism_vision_model": {"image_size": 54},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "voxtral": {"audio_token_id": VOCABULARY - 1, "audio_config": {"intermediate_size": 256}},
    "xmod": {"default_language": "en_XX"},
}
