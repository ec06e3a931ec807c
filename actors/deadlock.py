"""Find, from the counters alone, what a network at rest would wait for forever.

Each party waits on some channels: for the producers of those it lacks tokens on, or for the
consumers of those that are full. Following these waits leads to one of three places.

    a party that will act (a reader, an async firing)       backpressure: do nothing
    an open input, which the owner may or may not feed      there is hope
    only back to other waiting parties                      stuck

A full channel on the way is an artefact of bounded memory, and doubling it lets the network go on
(Parks' rule). Without one, stuck parties are in a true deadlock.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dataflow.actors.actor import Actor
from dataflow.actors.channel import Channel, Party
from dataflow.actors.network import Network
from dataflow.actors.ports import Inlet, Outlet
from dataflow.actors.wiring import Bounds
from dataflow.errors import DeadlockError
from dataflow.reach import reachable

_MOST_LISTED = 40


class Waits:
    """Who waits for whom, starting from some suspects."""

    def __init__(self, network: Network, suspects: Iterable[Party]) -> None:
        self.channels: dict[Party, list[Channel]] = {}
        self.targets: dict[Party, list[Party]] = {}
        sources: dict[Party, list[Party]] = {}
        frontier = list(suspects)[::-1]
        while frontier:
            party = frontier.pop()
            if party not in self.channels:
                inward, outward = _awaited(network, party)
                self.channels[party] = inward + outward
                self.targets[party] = [c.producer for c in inward] + [c.consumer for c in outward]
                for target in self.targets[party]:
                    sources.setdefault(target, []).append(party)
                frontier += self.targets[party]
        self.moving = _reach(filter(_will_act, self.channels), sources)
        self.hopeful = _reach(filter(_may_be_fed, self.channels), sources)

    def is_stuck(self, party: Party) -> bool:
        return party not in self.moving and party not in self.hopeful


def relieve(network: Network) -> None:
    """Grow a channel, end an actor that waits only to learn how it ends, or halt the network."""
    if not (network.ending or network.starvable) and _is_plain_backpressure(network):
        return
    hungry = _hungry_for_sources(network)
    suspects: list[Party] = [*network.blocked, *network.ending, *hungry]
    suspects += (actor for actor in network.starvable if not actor.finished)
    if not (suspects or network.open_inlets):
        suspects += (actor for actor in network.actors if not actor.finished)
    waits = Waits(network, suspects)
    full = _worth_growing(network, waits, hungry)
    bounds = network.wiring.bounds
    if growable := [channel for channel in full if grown(channel, bounds)]:
        smallest = min(growable, key=lambda channel: channel.capacity)
        while smallest.is_full and (sizes := grown(smallest, bounds)):
            smallest.resize(*sizes)
        if smallest.is_full or (
            isinstance(smallest.producer, Inlet) and smallest.producer.room <= 0
        ):
            relieve(network)  # no actor has been woken, so no turn would lead back here
    elif enders := [actor for actor in network.ending if waits.is_stuck(actor)]:
        for actor in enders:
            actor.end()
    else:
        # While the owner collects, it cannot feed the input that would have released the channel.
        full = [c for c in full if network.collecting or waits.is_stuck(c.producer)]
        if stuck := [c.producer for c in full] or list(filter(waits.is_stuck, suspects)):
            network.halt(_describe(waits, stuck, _remedy(full, bounds)))


def _is_plain_backpressure(network: Network) -> bool:
    """The usual case, told quickly: behind each full channel is a firing under way, or a reader."""
    if network.blocked and all(isinstance(p, Inlet) and p.room > 0 for p in network.blocked):
        return True  # their senders have yet to notice
    for party in network.blocked:
        channels = party.channels if isinstance(party, Inlet) else party.outgoing  # type: ignore[attr-defined]
        for channel in channels:
            if len(channel.tokens) >= channel.limit and not _leads_to_work(network, channel):
                return False
    return bool(network.working and network.blocked)


def _leads_to_work(network: Network, channel: Channel) -> bool:
    for _ in network.actors:  # any longer way is a circle
        consumer = channel.consumer
        if consumer not in network.blocked:
            return consumer in network.working or isinstance(consumer, Outlet)
        full = [each for each in consumer.outgoing if each.is_full]  # type: ignore[attr-defined]
        if not full:
            break
        channel = full[0]
    return False


def grown(channel: Channel, bounds: Bounds) -> tuple[int, int | None] | None:
    """A full channel's next capacity, in tokens and in bytes, unless it is at its limit."""
    tokens, size = channel.capacity, channel.capacity_bytes
    if size is not None and channel.is_full_by_weight:
        most = bounds.max_capacity_bytes
        return (tokens, min(2 * size, most)) if size < most else None
    return (min(2 * tokens, bounds.max_capacity), size) if tokens < bounds.max_capacity else None


def _awaited(network: Network, party: Party) -> tuple[list[Channel], list[Channel]]:
    """The input channels and the output channels that a party waits on."""
    if isinstance(party, Inlet):
        return [], [c for c in party.channels if c.is_full and party.awaits_room]
    if not isinstance(party, Actor):
        return [], []
    if party in network.blocked:
        return [], [channel for channel in party.outgoing if channel.is_full]
    lacking = [c for c in party.behavior.lacking(party.inputs) if not c.closed]
    holds_back = party.spec.lazy or (party.behavior.traits.on_demand and not lacking)
    if holds_back and not party.is_wanted():
        return lacking, [channel for channel in party.outgoing if not channel.abandoned]
    return lacking, []


def _will_act(party: Party) -> bool:
    if isinstance(party, Inlet):
        return (party.has_feeder or party.awaits_room) and party.room > 0
    if isinstance(party, Actor):
        held = party.network.holding and party.behavior.traits.asynchronous
        held = held or party.behavior.is_held or party in party.network.paused
        return held or party in party.network.working
    return isinstance(party, Outlet)


def _may_be_fed(party: Party) -> bool:
    if isinstance(party, Actor):  # one that reads and yields at will may yet hear from outside
        reading = party.behavior.traits.merging and bool(party.behavior.in_flight)
        return reading and party not in party.network.blocked
    return isinstance(party, Inlet) and not party.awaits_room


def _hungry_for_sources(network: Network) -> list[Actor]:
    """Actors that hold input, and lack only tokens that no input drives."""
    return [
        actor
        for actor in (network.actors if any(map(_runs_ahead, network.blocked)) else ())
        if actor.input_driven
        and not actor.finished
        and (lacking := actor.behavior.lacking(actor.inputs))
        and not any(channel.spec.driven or channel.spec.from_input for channel in lacking)
    ]


def _runs_ahead(party: Party) -> bool:
    """A source fills any channel it is given, so its being blocked is no reason to grow one."""
    return isinstance(party, Actor) and not (party.spec.driven or party.spec.lazy)


def _worth_growing(network: Network, waits: Waits, hungry: list[Actor]) -> list[Channel]:
    urgent = _reach([*hungry, *(p for p in network.blocked if not _runs_ahead(p))], waits.targets)
    full = [
        channel
        for party in network.blocked
        if party not in waits.moving and (party in urgent or party not in waits.hopeful)
        for channel in waits.channels[party]
    ]
    # Along a chain of full channels, only the last is the cause.
    return [channel for channel in full if channel.consumer not in network.blocked] or full


def _reach(starts: Iterable[Party], edges: Mapping[Party, list[Party]]) -> dict[Party, None]:
    return dict.fromkeys(reachable(starts, lambda party: edges.get(party, ())))


def _remedy(full: list[Channel], bounds: Bounds) -> str:
    if not full:
        return (
            "Give the cycle more initial tokens with delay=, or feed its Memorize on every round."
        )
    limit, option = f"{bounds.max_capacity} tokens", "max_capacity"
    if any(channel.is_full_by_weight for channel in full):
        limit, option = f"{bounds.max_capacity_bytes:,} bytes", "max_capacity_bytes"
    return (
        f"A full channel has reached the limit of {limit}. Keep the inputs and branches that are "
        f"joined in step, or raise {option}= in compile."
    )


def _describe(waits: Waits, stuck: list[Party], remedy: str) -> DeadlockError:
    parties = list(_reach(stuck, waits.targets))
    lines = [_describe_wait(p, channel) for p in parties for channel in waits.channels[p]]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
    message = "\n  ".join(["deadlock: nothing can fire.", *lines]) + f"\n{remedy}"
    return DeadlockError(message, tuple(p.name for p in parties if isinstance(p, Actor)))


def _describe_wait(party: Party, channel: Channel) -> str:
    consumer, required = channel.consumer, 1
    if isinstance(consumer, Actor):
        required = consumer.behavior.needs[consumer.inputs.index(channel)] or 1
    wait = "tokens" if consumer is party else "room" if channel.is_full else "demand"
    return (
        f"{party.name!r} waits for {wait} on {channel.spec.name}: produced {channel.produced}, "
        f"consumed {channel.consumed}, required {required}, capacity {channel.capacity}"
    )
