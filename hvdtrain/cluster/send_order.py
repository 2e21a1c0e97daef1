"""Plans which gradients go into which bucket, and when each is sent, from the order seen in earlier steps."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from hvdtrain.cluster.buckets import cut
from hvdtrain.cluster.team import Team

DIFFERENT_PARAMETERS = "The workers' optimizers hold different parameters. Add a parameter on every worker alike."
_IDLE_STEPS = 64  # a parameter that has had no gradient for so many steps, as when it is frozen, is no longer sent


class Group(NamedTuple):
    """The names of the parameters in one gradient bucket, and when the bucket is sent."""

    names: list[str]
    leaves_early: bool  # sent as soon as its last gradient arrives, and not after the backward pass


class SendOrder:
    """Records the order in which gradients arrive, and lets all workers agree on buckets that follow that order."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self.members: list[str] = []  # the parameters in the buckets, in order
        self.irregular: set[str] = set()  # those whose gradients have come twice or late
        self.is_armed = False  # true during this worker's last backward pass of the step
        # Each autograd node is held with its hook's handle, or it would be freed.
        self._hooks: list[tuple[Any, Any]] = []
        self._nodes: list[Any] = []  # held so that autograd does not rebuild them in each forward pass
        self._arrivals: list[str] = []
        self._idle, self._most_idle = np.zeros(0, np.int64), _IDLE_STEPS  # each member's steps without a gradient

    def watch(self, named: Mapping[str, nn.Parameter]) -> None:
        """Adds hooks that record the order in which the next backward pass produces these parameters' gradients."""
        for name, parameter in named.items():
            self.after_gradient(parameter, partial(self._arrivals.append, name))

    def after_gradient(
        self, parameter: Tensor, action: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        """Calls `action` when a parameter's gradient arrives in the step's last pass, and `otherwise` in earlier
        passes.

        It runs after any hooks that the user has put on the parameter, so those still see the gradient.
        """
        if parameter.requires_grad:
            node = get_gradient_edge(parameter).node
            self._hooks.append((node, node.register_hook(lambda *_: action() if self.is_armed else otherwise())))

    def close(self) -> None:
        for _, handle in self._hooks:
            handle.remove()
        self._hooks, self._nodes, self._arrivals = [], [], []

    def count_idle(self, uses: NDArray[Any]) -> None:
        """Counts each parameter's steps without a gradient, given how many workers had one for it in this step."""
        self._idle = np.where(uses == 0, self._idle + 1, 0)

    def forget_idle(self) -> bool:
        """Stops sending parameters that have long had no gradient, and returns whether there were any.

        The limit doubles each time, so that a rarely used parameter does not keep coming and going.
        """
        if self._idle.max() <= self._most_idle:
            return False
        self.members = [name for name, idle in zip(self.members, self._idle, strict=True) if idle <= self._most_idle]
        self._most_idle *= 2
        return True

    def agree(self, named: Mapping[str, nn.Parameter], *, by_tensor: bool = False) -> list[Group]:
        """Agrees with the other workers on the buckets, and removes all hooks.

        The buckets hold the parameters that have a gradient on any worker, or have had one recently.
        """
        order, regular = self._order(named)
        self.close()
        parameters = [named[name] for name in order]
        if by_tensor:
            groups = [[index] for index in range(len(order))]
        else:
            groups = cut([p.nbytes for p in parameters], [(p.device, p.dtype) for p in parameters])
        self.members = [order[index] for group in groups for index in group]
        self._idle = np.zeros(len(order), np.int64)
        self._nodes = [get_gradient_edge(parameter).node for parameter in parameters if parameter.requires_grad]
        return [Group([order[n] for n in group], group is not groups[-1] and group[-1] < regular) for group in groups]

    def _order(self, named: Mapping[str, nn.Parameter]) -> tuple[list[str], int]:
        """Returns the names of the parameters to send, and how many at the front have a known, regular order of
        arrival.
        """
        outline = hash(tuple(parameter.shape for parameter in named.values()))
        names = list(named)
        places = {name: place for place, name in enumerate(names)}
        used = [place for place, parameter in enumerate(named.values()) if parameter.grad is not None]
        self.irregular.update(name for name, times in Counter(self._arrivals).items() if times > 1)
        irregular, arrivals = ([places[x] for x in some if x in places] for some in (self.irregular, self._arrivals))
        outlines, all_used, all_irregular, all_arrivals = zip(
            *self._team.gather((outline, used, irregular, arrivals)), strict=True
        )
        if len(set(outlines)) > 1:
            self._team.fail_together(DIFFERENT_PARAMETERS)
        # With no gradient anywhere, the first parameter is sent, so that there is a bucket to carry the tally.
        sent = set().union(*all_used, (places[name] for name in self.members if name in places)) or {0}
        unsure = set().union(*all_irregular)
        self.irregular = {names[place] for place in unsure}
        regular = [place for place in max(all_arrivals, key=len) if place in sent and place not in unsure]
        return [names[place] for place in (*regular, *sorted(sent - set(regular), reverse=True))], len(regular)
