# The public names. Type checkers read this file, and so does __init__.py.

from .gradients import check_gradients as check_gradients
from .invariance import assert_chunk_invariant as assert_chunk_invariant
from .invariance import assert_schedule_invariant as assert_schedule_invariant
from .simulation import SimulationFailure as SimulationFailure
from .simulation import simulate as simulate
