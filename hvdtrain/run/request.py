"""What a command asks for when it has its model, data and task built."""

from typing import NamedTuple

from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.team import Team
from hvdtrain.config.schema import TrainConfig
from hvdtrain.models.weights import Origin
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage.access import Storage
from hvdtrain.system.notices import Notices


class Request(NamedTuple):
    """The arguments of `assembly.assemble`, which are the same in all the steps of building."""

    given: TrainConfig  # before any default is filled in
    overrides: Overrides
    team: Team
    storage: Storage
    notices: Notices
    training: bool
    resumed: Origin | None
    planned: Cluster
