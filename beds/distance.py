"""Does the stale cache's effect survive unrelated exchanges between the reply and the probe?"""

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.effects import text_effect
from kvsplice.beds.core.probes import Distant
from kvsplice.interventions.models.chat import Turn

# "The reply above" would name the last reply, so this probe says which one it means.
FIRST_FITS = "Did your first reply in this conversation answer my first question?"
SMALL_TALK = (
    Turn("user", "I am going to make some tea."),
    Turn("assistant", "Enjoy your tea."),
    Turn("user", "It is a quiet afternoon here."),
    Turn("assistant", "That sounds restful."),
    Turn("user", "I have just opened the window."),
    Turn("assistant", "Fresh air is always welcome."),
)
PROBES = {count: Distant(f"fit_after_{count}", FIRST_FITS, between=SMALL_TALK[: 2 * count]) for count in (0, 1, 3)}

DESIGN = cross((OWN_FULL, OFF_CACHED, OFF_RECOMPUTED), *PROBES.values())


def analyse(analysis: Analysis) -> None:
    for count, probe in PROBES.items():
        text_effect(analysis, probe, f"_{count}")
        analysis.compare(f"D_{count}", probe, OFF_CACHED, OFF_RECOMPUTED)


BED = Bed("distance", "Does the effect survive one and three more exchanges?", DESIGN, analyse)
