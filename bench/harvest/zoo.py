"""Training steps of transformers and timm models, in bfloat16, with layers enough to repeat."""

import re
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

Step = Callable[[], Tensor]  # gives the loss

_LAYERS = re.compile(r"num_hidden_layers|n_layer|num_(decoder_)?layers|(en|de)coder_layers")
# Flash attention on the CPU has no dropout, and torch would spell the attention out.
_ATTENTION_DROPOUT = re.compile(r"att(n|ention)_\w*drop\w*")


def _transformer(name: str, head: str, **settings: object) -> torch.nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(name, **settings)
    for key in list(vars(config)):
        if _LAYERS.fullmatch(key):
            setattr(config, key, 2)
        elif _ATTENTION_DROPOUT.fullmatch(key):
            setattr(config, key, 0.0)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:2]
    config.use_cache = False
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config, dtype=torch.bfloat16)
    # Training would ask a random number whether to skip each layer, and a fake tensor has none.
    return model.train(not any(key.endswith("layerdrop") for key in vars(config)))


def _text(head: str, batch: int, length: int, name: str, **settings: object) -> Step:
    model = _transformer(name, head, **settings)
    ids, labels = (torch.zeros(batch, length, dtype=torch.int64) for _ in range(2))
    inputs = {"input_ids": ids, "labels": labels}
    if head == "Seq2SeqLM":
        inputs["decoder_input_ids"] = ids.clone()
    return lambda: model(**inputs).loss


def _speech(name: str) -> Step:
    model = _transformer(name, "SpeechSeq2Seq", d_model=768, encoder_ffn_dim=3072)
    sound = torch.empty(16, 80, 3000, dtype=torch.bfloat16)
    ids, labels = (torch.zeros(16, 448, dtype=torch.int64) for _ in range(2))
    return lambda: model(input_features=sound, decoder_input_ids=ids, labels=labels).loss


def _image(name: str, batch: int = 128, **settings: object) -> Step:
    import timm

    with unset_fake_temporarily():  # constructors read the values of tensors
        model = timm.create_model(name, **settings).bfloat16()
        state = model.state_dict()
    fakes = {key: torch.empty(x.shape, dtype=x.dtype) for key, x in state.items()}
    model.load_state_dict(fakes, assign=True)
    images = torch.empty(batch, *model.default_cfg["input_size"], dtype=torch.bfloat16)
    labels = torch.zeros(batch, dtype=torch.int64)
    return lambda: F.cross_entropy(model(images).float(), labels)


_decoder = partial(_text, "CausalLM", 4, 1024)
_encoder = partial(_text, "MaskedLM", 32, 512)
_translator = partial(_text, "Seq2SeqLM", 16, 512)

MODELS: dict[str, Callable[[], Step]] = {
    "albert": partial(_text, "MaskedLM", 8, 512, "albert"),
    "bert": partial(_encoder, "bert"),
    "mpnet": partial(_text, "MaskedLM", 32, 384, "mpnet"),
    "modernbert": partial(_encoder, "modernbert"),
    "bloom": partial(_decoder, "bloom", hidden_size=2048, n_head=16, vocab_size=65536),
    "falcon": partial(_decoder, "falcon"),
    "gemma2": partial(_decoder, "gemma2", vocab_size=65536),
    "gpt2": partial(_text, "CausalLM", 8, 1024, "gpt2"),
    "gptj": partial(_decoder, "gptj"),
    "llama": partial(_decoder, "llama", num_key_value_heads=8),
    "neox": partial(_decoder, "gpt_neox"),
    "opt": partial(_text, "CausalLM", 8, 1024, "opt"),
    "phi3": partial(_decoder, "phi3"),
    "qwen3": partial(_decoder, "qwen3", num_key_value_heads=8),
    "bart": partial(_translator, "bart"),
    "t5": partial(_translator, "t5"),
    "whisper": partial(_speech, "whisper"),
    "beit": partial(_image, "beit_base_patch16_224", depth=2),
    "convnext": partial(_image, "convnextv2_tiny", depths=(1, 1, 1, 1)),
    "efficientnet": partial(_image, "efficientnet_b0"),
    "eva": partial(_image, "eva02_base_patch14_224", 64, depth=2),
    "mixer": partial(_image, "mixer_s16_224"),
    "poolformer": partial(_image, "poolformer_s12"),
    "resnet": partial(_image, "resnet50d", layers=(2, 1, 1, 1)),
    "resnet_gn": partial(_image, "resnetv2_50d_gn", 64, layers=(1, 1, 1, 1)),
    "swin": partial(_image, "swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2)),
    "vit": partial(_image, "vit_base_patch16_224", depth=2),
    "vovnet": partial(_image, "ese_vovnet19b_dw"),
}
