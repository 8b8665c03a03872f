"""Which tensors belong to the routed experts of a mixture. Shared experts and routers do not."""

import re

from workbench.core.tiles import Shape

# transformers 5 holds a layer's experts in two stacks, GATE_UP and DOWN. Most checkpoints store each expert's three
# matrices apart, and GGUF stores three stacks.
GATE_UP, GATE, UP, DOWN = "gate_up_proj", "gate_proj", "up_proj", "down_proj"
STACKS = (GATE_UP, GATE, UP, DOWN)  # in the order in which transformers defines them
MIXTRAL_PROJECTIONS = {"w1": GATE, "w3": UP, "w2": DOWN}
ROUTERS = ("gate", "router")  # the module beside the experts that chooses among them
GGUF_STACK = re.compile(r"blk\.(?P<layer>\d+)\.ffn_(?P<projection>gate|up|down)_exps\.weight")

_ONE_EXPERT = re.compile(
    r"(?<![^./])(?:(?:local_)?experts[./](?:expert_)?|expert_|ffn_(?:gate|up|down)\.)(\d{1,9})(?![^./])"
)
# transformers' names, GGUF's, MLX's and Granite's.
_STACK = re.compile(r"(?<![^./])(?:experts|ffn_\w+_exps|switch_mlp|block_sparse_moe\.(?:in|out)put_linear)[./]")


def usual_projection(module: str) -> str:
    """The name that a stack has for one expert's module.

    >>> usual_projection("w3"), usual_projection("down_proj")
    ('up_proj', 'down_proj')
    """
    return MIXTRAL_PROJECTIONS.get(module, module)


def with_gate_and_up_fused(name: str) -> str:
    return name.replace(GATE, GATE_UP) if GATE in name else name.replace(UP, GATE_UP)


def from_mlx_name(name: str) -> str:
    """MLX calls a layer's stacked experts switch_mlp."""
    return name.replace(".switch_mlp.", ".experts.")


def expert_number(name: str) -> int | None:
    """The number of the expert that a tensor belongs to, where each has tensors of its own.

    >>> expert_number("layers.2.mlp.experts.17.up_proj.weight"), expert_number("layers.2.mlp.shared_experts.up_proj")
    (17, None)
    """
    match = _ONE_EXPERT.search(name)
    return int(match[1]) if match else None


def is_expert_stack(name: str, shape: Shape) -> bool:
    """Whether a tensor holds a matrix or a bias for each expert, along its first axis."""
    is_stacked = len(shape) > 2 or (len(shape) == 2 and name.endswith("bias"))
    return is_stacked and bool(_STACK.search(name)) and expert_number(name) is None


def has_experts(name: str, shape: Shape) -> bool:
    """Whether a tensor is one expert's, or a stack of them."""
    return expert_number(name) is not None or is_expert_stack(name, shape)
