"""Tiny forms of the most used families of `transformers`, each with its batches."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf

VOCABULARY = 1024
IMAGE, VIDEO, IMAGE_START = 5, 6, 7

# No length equals a width, and each spans one more chunk of 64 than the one before.
LENGTHS = (21, 70, 133, 197)

_LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TEXT = _LAYERS | {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
_GROUPED = _TEXT | {"num_key_value_heads": 1, "head_dim": 32}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_TWO_STACKS = {
    "vocab_size": VOCABULARY,
    "d_model": 64,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "use_cache": False,
}
_T5 = {
    "vocab_size": VOCABULARY,
    "d_model": 64,
    "d_kv": 32,
    "d_ff": 128,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
    "use_cache": False,
}
_MEL_BINS = 8
_FRAMES = 48
_SPEECH = {"num_mel_bins": _MEL_BINS, "max_source_positions": _FRAMES // 2}


def _text(step):
    """Two rows, of which the first is padded."""
    length = LENGTHS[step]
    ids = torch.randint(10, VOCABULARY, (2, length))
    mask = torch.arange(length) < torch.tensor([[length - 3 - step], [length]])
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def _text_to_text(step):
    labels = torch.randint(10, VOCABULARY, (2, LENGTHS[step] // 2 + 1))
    return _text(step) | {"labels": labels}


def _speech_to_text(step):
    return {"input_features": torch.randn(2, _MEL_BINS, _FRAMES), "labels": _text(step)["labels"]}


def _images(step):
    """An image has one size, so it is their number that changes."""
    count = 3 + 2 * step
    return {"pixel_values": torch.randn(count, 3, 16, 16), "labels": torch.randint(2, (count,))}


def _text_with_images(step):
    """Each step has more images, and wider ones. Four patches make a token."""
    batch = _text(step)
    widths = [6 + 2 * step + 2 * image for image in range(1 + step)]
    tokens = [token for width in widths for token in (IMAGE_START, *[IMAGE] * width)]
    ids = batch["input_ids"]
    ids[:, : len(tokens)] = torch.tensor(tokens)
    grids = torch.tensor([[1, 4, width] for width in widths] * 2)
    return batch | {
        "pixel_values": torch.randn(grids.prod(1).sum(), 12),
        "image_grid_thw": grids,
        "mm_token_type_ids": (ids == IMAGE).int(),
    }


class Family(NamedTuple):
    auto_class: type
    settings: dict
    batch: Callable[[int], dict] = _text


def _decoder(settings):
    return Family(hf.AutoModelForCausalLM, settings)


def _encoder(settings):
    return Family(hf.AutoModelForMaskedLM, settings)


def _seeing(**vision):
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "rope_theta": 1e4}
    tower = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 64,
        "patch_size": 2,
        "temporal_patch_size": 1,
    }
    settings = {
        "text_config": _GROUPED | {"rope_parameters": rope},
        "vision_config": tower | vision,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": IMAGE_START,
    }
    return Family(hf.AutoModelForImageTextToText, settings, _text_with_images)


FAMILIES = {
    "llama": _decoder(_GROUPED),
    "qwen2": _decoder(_GROUPED),
    "qwen3": _decoder(_GROUPED),
    "qwen3_5_text": _decoder(_GROUPED | _DELTA_RULE),
    "mistral": _decoder(_GROUPED | {"sliding_window": 16}),
    "gemma2": _decoder(_GROUPED | _WINDOW),
    "gemma3_text": _decoder(_GROUPED | _WINDOW),
    "phi3": _decoder(_GROUPED),
    "glm4": _decoder(_GROUPED),
    "olmo2": _decoder(_GROUPED),
    "granite": _decoder(_GROUPED),
    "gpt2": _decoder(_TEXT),
    "gpt_neox": _decoder(_TEXT),
    "opt": _decoder(_TEXT | {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "falcon": _decoder(_TEXT),
    "bloom": _decoder(_TEXT),
    "qwen3_moe": _decoder(_GROUPED | _EXPERTS),
    "qwen3_next": _decoder(
        _GROUPED | _EXPERTS | _DELTA_RULE | {"shared_expert_intermediate_size": 32}
    ),
    "mixtral": _decoder(_GROUPED | _LOCAL_EXPERTS),
    "deepseek_v3": _decoder(_TEXT | _LATENT_ATTENTION | _ROUTED_EXPERTS),
    "gpt_oss": _decoder(_GROUPED | _WINDOW | _LOCAL_EXPERTS),
    "bert": _encoder(_TEXT),
    "roberta": _encoder(_TEXT),
    "distilbert": _encoder(_TEXT | {"hidden_dim": 128}),
    "t5": Family(hf.AutoModelForSeq2SeqLM, _T5, _text_to_text),
    "bart": Family(hf.AutoModelForSeq2SeqLM, _TWO_STACKS, _text_to_text),
    "whisper": Family(hf.AutoModelForSpeechSeq2Seq, _TWO_STACKS | _SPEECH, _speech_to_text),
    "vit": Family(
        hf.AutoModelForImageClassification, _LAYERS | {"image_size": 16, "patch_size": 4}, _images
    ),
    "qwen2_5_vl": _seeing(window_size=8, fullatt_block_indexes=[1]),
    "qwen3_vl": _seeing(num_position_embeddings=16, deepstack_visual_indexes=[0]),
}


def build(name):
    """Without dropout, so that two runs can be compared."""
    family = FAMILIES[name]
    config = hf.AutoConfig.for_model(name, **family.settings)
    for setting, value in config.to_dict().items():
        if "drop" in setting and isinstance(value, float):
            setattr(config, setting, 0.0)
    return family.auto_class.from_config(config)
