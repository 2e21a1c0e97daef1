"""A user's script that fails. Its arguments say how, and when another library sets an excepthook."""

import logging
import sys
from pathlib import Path

from hvdtrain import Callback
from tests.support import toy

fault, hooked = sys.argv[1:]
logging.basicConfig()


def set_hook():
    before = sys.excepthook

    def hook(*error):
        Path("hook was called").touch()
        if hooked == "during":  # as wandb's does
            sys.__excepthook__(*error)
            before(*error)
        else:
            logging.error("uncaught", exc_info=error)

    sys.excepthook = hook


class Fault(Callback):
    def on_step(self, trainer):
        if (hooked, trainer.step) == ("during", 1):
            set_hook()
        if (fault, trainer.rank, trainer.step) == ("model", 1, 2):
            trainer.model[2].forward = lambda x: 1 / 0


if hooked == "before":
    set_hook()
trainer = toy.trainer("run", callbacks=[Fault()], max_steps=3, ema=fault == "input" or None)
trainer.fit()
if hooked == "after":
    set_hook()
if fault == "script" or trainer.rank == 1:
    raise ZeroDivisionError("the script's own")
trainer.validate()  # which waits for worker 1
