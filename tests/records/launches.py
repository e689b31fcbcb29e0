"""Records of short simulated launches, with round figures."""

from tests.support.recording import Recordings
from tests.support.simulation import Simulation


def record_of(run="job", *, at=0, transfer=0.1, data=0.0, status="finished", flops=4e14, **options):
    """Two ranks make 100 steps. With the defaults, a step takes 1 s and the MFU is 0.4."""
    sim = Simulation()
    sim.now += at
    daemons, ranks = Recordings(sim), sim.job(2, run=run, **options)
    phases = {"data": data, "forward": 0.3, "backward": 0.5, "optimizer": 0.1}
    sim.steps(ranks, 100, lambda *_: phases, transfer=transfer, flops=flops)
    for rank in ranks if status else ():
        rank.end(status)
    (record,) = daemons.central.records
    return record
