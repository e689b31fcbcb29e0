"""The probe: it counts the work of any torch model, under any trainer or in a plain loop.

hooks -> probe -> formula or meter -> steps. `loop` drives the probe where no trainer does.
`brackets` and `optimizers` find the phases. Under Megatron and torchtitan, `frameworks` counts in
the probe's place.
"""

# First, because under `perfd run` this import loads the modules here.
import torch  # noqa: F401
