"""Works out what a user has meant by a model's name that lacks its `timm:` or `hf:`, or is misspelt."""

import os
import re

from hvdtrain.errors import did_you_mean
from hvdtrain.models.factory import HUB, TIMM
from hvdtrain.system.text import quoted

# The ways in which a browser and timm name a repository on the Hugging Face hub.
_ON_THE_HUB = re.compile(r"(?:https://(?:huggingface|hf)\.co/|hf[-_]hub:|timm:)([\w-][\w.-]*/[\w.-]+)/?")
_WEIGHT_FILES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def of_hub_address(arch: str) -> str | None:
    """Returns our name for a model that is given by its address on the hub, or None for any other name."""
    found = _ON_THE_HUB.fullmatch(arch)
    return _of_repository(found[1]) if found else None


def _of_repository(name: str) -> str:
    return TIMM + name.removeprefix("timm/") if name.startswith("timm/") else quoted(HUB + name)


def for_unknown(arch: str, known: list[str], flag: str) -> str:
    """Returns a sentence to append to the refusal of a name that has no prefix and is not among the `known` ones."""
    if arch.endswith(_WEIGHT_FILES) or os.path.isfile(os.path.join(arch, "last.pt")):
        return f" Did you mean {'--weights' if flag == '--arch' else f'{flag}-weights'} {quoted(arch)}?"
    if "/" in arch or os.path.isfile(os.path.join(arch, "config.json")):
        return f" Did you mean {_of_repository(arch)}?"
    if arch.lower() in known:
        return f" Did you mean {arch.lower()}?"
    return (
        _for_timm(arch)
        or did_you_mean(arch.lower(), known)
        or " Use a torchvision name such as resnet50, or timm:NAME, or hf:ORG/NAME."
    )


def _for_timm(name: str) -> str:
    """Suggests timm's model of this name. A dot shows that timm is meant, since it sets off the name of the weights."""
    try:
        import timm  # only now, since it is optional and takes seconds
    except ImportError:
        return f" Did you mean {quoted(TIMM + name)}? It needs: pip install 'hvdtrain[timm]'" if "." in name else ""
    if "." in name:
        return did_you_mean(name, timm.list_pretrained(), lambda near: TIMM + near)
    return f" Did you mean {TIMM}{name}?" if timm.is_model(name) else ""
