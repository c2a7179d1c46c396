"""Which modules `optimize` compiles. Nothing here is run."""

import pytest
import torch
from recipe_support import hf, language_model, peft, with_lora
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from training_support import Block, LanguageModel

import torch_ascend_backend as ascend
from torch_ascend_backend._optimize.units import units_of


def found(model):
    """The names of the blocks, and of the other units."""
    names = {module: name for name, module in model.named_modules()}
    units = units_of(model)
    blocks = [names[unit.module] for unit in units if unit.is_block]
    return blocks, [names[unit.module] for unit in units if not unit.is_block]


def test_the_members_of_a_list_are_blocks():
    assert found(LanguageModel(layers=2)) == (["blocks.0", "blocks.1"], [])


def test_a_checkpoint_wrapper_stays_outside():
    model = LanguageModel(layers=1)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    assert found(model) == (["blocks.0._checkpoint_wrapped_module"], [])


def test_what_repeats_in_a_sequential_is_a_block():
    stem = nn.TransformerEncoderLayer(16, 2)
    model = nn.Sequential(stem, Block(0, 8), nn.ReLU(), Block(0, 8))
    assert found(model) == (["1", "3"], ["0"])


def test_a_list_of_lists_is_looked_into():
    model = LanguageModel()
    model.blocks = nn.ModuleList([nn.ModuleList([Block(0, 8), nn.LayerNorm(16)])])
    assert found(model) == (["blocks.0.0"], [])


def test_a_block_that_is_used_twice_is_found_once():
    model = LanguageModel()
    model.again = nn.ModuleList([model.blocks[0]])
    assert found(model) == (["blocks.0"], [])


def test_a_model_with_no_blocks_is_one_unit():
    layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    assert found(layers) == ([], [""])
    adapted = peft.get_peft_model(layers, peft.LoraConfig(target_modules=["0", "2"]))
    assert found(adapted) == ([], ["base_model.model"])


def test_a_language_model_under_peft():
    blocks, others = found(with_lora(language_model(num_hidden_layers=2)))
    assert blocks == ["base_model.model.model.layers.0", "base_model.model.model.layers.1"]
    assert others == ["base_model.model.model.norm", "base_model.model.model.rotary_emb"]


def test_the_blocks_of_both_towers():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tower = {**sizes, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = hf.CLIPModel(hf.CLIPConfig(text_config=tower, vision_config=tower))
    blocks, _ = found(model)
    assert {"text_model.encoder.layers.0", "vision_model.encoder.layers.0"} <= set(blocks)


def test_bad_arguments_are_refused_at_once_and_change_nothing():
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        ascend.optimize(torch.sin)
    model = LanguageModel()
    with pytest.raises(ValueError, match="unknown option 'stict'"):
        ascend.optimize(model, {"stict": True})
    assert not any("forward" in vars(module) for module in model.modules())
