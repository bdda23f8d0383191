"""Turns a gang's topology rule into ordered levels, and lists the sets of nodes to try it in, best first.

A *level* divides the nodes into *domains*: racks by a node label, say, or the HyperNodes of one tier. A gang tries the
levels from the narrowest to the one that it requires. On each it takes the tightest domain that holds it, so that
roomy domains stay whole for larger gangs. Placement, preemption, reservations and moves all get their domains here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from berthd.model.groups.hypernodes import HYPERNODES, HyperNode, HyperNodeMember
from berthd.model.groups.kueue import KUEUE_TOPOLOGIES
from berthd.model.groups.pod_group import TierRule, TopologyRule
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.table import Mask, NodeTable

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Level:
    name: str
    """What one domain is, such as `rack` or `HyperNode of tier 2`."""
    codes: NDArray[np.intp]
    """For each row, its domain's number. 0 stands for nodes that are in none."""
    domain_names: Sequence[str]

    def totals(self, per_node: NDArray[np.int64] | Floats | Mask) -> Floats:
        """Return the sum over each domain's nodes, by the domain's number."""
        totals = np.bincount(self.codes, per_node, len(self.domain_names)).astype(np.float64)
        totals[0] = 0
        return totals

    def __and__(self, other: "Level") -> "Level":
        """Return the level whose domains lie in one domain of each."""
        width = len(other.domain_names)
        pairs = np.where((self.codes > 0) & (other.codes > 0), self.codes * width + other.codes, 0)
        found, codes = np.unique(np.append(pairs, 0), return_inverse=True)
        names = [f"{self.domain_names[pair // width]},{other.domain_names[pair % width]}" for pair in found.tolist()]
        return Level(f"{self.name} and {other.name}", codes[:-1], names)


@dataclass(frozen=True, slots=True)
class Levels:
    preferred: tuple[Level, ...]
    """Narrowest first."""
    widest: Level
    """The level that the gang requires, or one whose only domain is the whole cluster."""
    is_required: bool
    narrower: Level | None = None
    """The level below the first that is tried. The gang uses few of its domains."""
    wider: Level | None = None
    """The level above `widest`, which breaks ties."""


def _whole_cluster(table: NodeTable) -> Level:
    return table.remember(Level, lambda: Level("cluster", np.ones(len(table), np.intp), ("", "the cluster")))


def label_level(table: NodeTable, labels: tuple[str, ...]) -> Level:
    def make() -> Level:
        if len(labels) > 1:
            return label_level(table, labels[:-1]) & label_level(table, labels[-1:])
        domains = table.domains(labels[0])
        return Level(labels[0], domains.codes, [f"{labels[0]}={value}" for value in domains.values])

    return table.remember((Level, labels), make)


class _Network:
    """The HyperNodes, as one level for each tier."""

    def __init__(self, hypernodes: Version[HyperNode]) -> None:
        self._hypernodes = sorted(hypernodes.values(), key=lambda found: (found.tier, found.name))
        self.tier_names = {found.tier_name: found.tier for found in self._hypernodes if found.tier_name}
        self._table: NodeTable | None = None
        self._levels: dict[int, Level] = {}
        self._seen: set[str] = set()
        self._matches: dict[HyperNodeMember, list[str]] = {}
        """The node names that each pattern matches. Only new names are matched when the nodes change."""

    def levels(self, table: NodeTable) -> dict[int, Level]:
        """Return the levels by tier, lowest first. A HyperNode with no parent on a tier is a domain there too."""
        if table is self._table:
            return self._levels
        new_names = [name for name in table.names if name not in self._seen]
        self._seen.update(new_names)
        names, codes = ["", *(found.name for found in self._hypernodes)], np.zeros(len(table), np.intp)
        rows_of: dict[str, NDArray[np.intp]] = {}
        self._table, self._levels = table, {}
        for code, hypernode in enumerate(self._hypernodes, 1):
            parts = [self._rows(table, member, rows_of, new_names) for member in hypernode.members]
            rows_of[hypernode.name] = np.unique(np.concatenate([np.zeros(0, np.intp), *parts]))
            if hypernode.tier not in self._levels:
                codes = codes.copy()
                self._levels[hypernode.tier] = Level(f"HyperNode of tier {hypernode.tier}", codes, names)
            codes[rows_of[hypernode.name]] = code
        return self._levels

    def _rows(
        self, table: NodeTable, member: HyperNodeMember, rows_of: dict[str, NDArray[np.intp]], new_names: list[str]
    ) -> NDArray[np.intp]:
        if not member.is_node:
            children = [*filter(member.pattern.search, rows_of)] if member.pattern else [member.name]
            return np.concatenate([np.zeros(0, np.intp), *(rows_of[name] for name in children if name in rows_of)])
        if member.selector is not None:
            return table.selected(member.selector).nonzero()[0]
        names = [member.name]
        if member.pattern:
            names = self._matches.setdefault(member, [])
            names += filter(member.pattern.search, new_names)
        return np.array([table.rows[name] for name in names if name in table.rows], np.intp)


def _tier_levels(session: Session, rule: TierRule) -> tuple[list[Level], Level | None, Level | None]:
    """Return the preferred levels, the required one, and the one above that."""
    network = session.derived(HYPERNODES, _Network)
    by_tier = network.levels(session.table)
    if not rule.is_hard:
        return list(by_tier.values()), None, None
    highest = network.tier_names.get(rule.highest_tier_name, -1) if rule.highest_tier_name else rule.highest_tier
    allowed = [level for tier, level in by_tier.items() if highest is None or tier <= highest]
    if not allowed:
        name = f"HyperNode of tier {rule.highest_tier_name or highest or 'any'}, and there is none"
        return [], Level(name, np.zeros(len(session.table), np.intp), ("",)), None
    return allowed[:-1], allowed[-1], next(iter(list(by_tier.values())[len(allowed) :]), None)


def _kueue_levels(session: Session, label: str) -> tuple[str, ...]:
    """Return the labels of the first Topology that has this one, widest first; or this one alone."""
    topologies = session.snapshot.objects(KUEUE_TOPOLOGIES)
    return next((topologies[name] for name in sorted(topologies) if label in topologies[name]), (label,))


def levels_for(session: Session, rule: TopologyRule) -> Levels:
    table = session.table
    preferred, required, wider = _tier_levels(session, rule.tiers) if rule.tiers else ([], None, None)
    narrower, labels = None, rule.required_labels
    for label in labels[:1] if len(labels) == 1 else ():
        path = _kueue_levels(session, label)
        depth = path.index(label) + 1
        labels = path[:depth]  # racks of one name in two blocks are two racks
        narrower = label_level(table, path[: depth + 1]) if depth < len(path) else None
        wider = label_level(table, path[: depth - 1]) if depth > 1 else wider
    if labels:
        preferred = [level & label_level(table, labels) for level in preferred]
        required = required & label_level(table, labels) if required else label_level(table, labels)
    if rule.preferred_labels:
        path = _kueue_levels(session, rule.preferred_labels[0]) if len(rule.preferred_labels) == 1 else ()
        depths = range(path.index(rule.preferred_labels[0]) + 1, 0, -1) if path else ()
        wanted = [label_level(table, path[:depth]) for depth in depths] or [label_level(table, rule.preferred_labels)]
        preferred, narrower = [*(level & required if required else level for level in wanted), *preferred], None
    return Levels(tuple(preferred), required or _whole_cluster(table), required is not None, narrower, wider)


def occupied_domain(table: NodeTable, level: Level, placed: Sequence[Pod]) -> int:
    """Return the number of the domain that has most of these pods, or 0 if none is in any."""
    counts = np.bincount(level.codes[[table.rows[pod.node] for pod in placed]], minlength=1)
    counts[0] = 0
    return int(counts.argmax())


@dataclass(frozen=True, slots=True)
class DomainRanking:
    """What the caller knows of the room, which decides the order of domains."""

    may_hold: Callable[[Level], Mask]
    """Tells for each of a level's domains whether the gang could fit in it. It may err towards yes."""
    share: Floats
    """For each row, the share of the gang that the node could hold."""
    cost: Floats | None = None
    """For each row, what using the node is worth avoiding. The lowest sum comes before the tightest fit."""
    held_row: int | None = None
    """A node on which room is held for the gang."""
    prefers_roomiest: bool = False


def domains(
    table: NodeTable, levels: Levels, placed: Sequence[Pod], ranking: DomainRanking, within: Mask
) -> Iterator[Mask]:
    """Yield the sets of nodes to try, best first. Members that run already confine the others to their domain."""
    ladder = [levels.narrower, *levels.preferred, levels.widest, levels.wider]
    for narrower, level, wider in zip(ladder, ladder[1:-1], ladder[2:], strict=False):
        assert level
        codes = ranking.may_hold(level).nonzero()[0]
        if placed and (occupied := occupied_domain(table, level, placed)):
            codes = codes[codes == occupied]
        for code in _best_first(level, wider, codes, ranking):
            domain = within & (level.codes == code)
            if narrower and ranking.held_row is None and ranking.cost is None:
                fewest = domain & _fewest_domains(table, narrower, ranking.share * domain, placed)
                if np.count_nonzero(fewest) not in (0, np.count_nonzero(domain)):
                    yield fewest
            yield domain


def _best_first(level: Level, wider: Level | None, codes: NDArray[np.intp], ranking: DomainRanking) -> list[int]:
    if len(codes) > 1:
        shares = level.totals(ranking.share)[codes].round(9)
        keys = [-shares if ranking.prefers_roomiest else shares]
        if wider:
            parent_share = np.zeros(len(level.domain_names))
            parent_share[level.codes] = wider.totals(ranking.share)[wider.codes]
            keys.insert(0, parent_share[codes])
        if ranking.cost is not None:
            keys.append(level.totals(ranking.cost)[codes].round(9))
        if ranking.held_row is not None:
            keys.append((codes != level.codes[ranking.held_row]).astype(np.float64))
        codes = codes[np.lexsort(keys)]
    return list(map(int, codes))


def _fewest_domains(table: NodeTable, level: Level, share: Floats, placed: Sequence[Pod]) -> Mask:
    """Choose the domains in use, then the roomiest, and for the last members the tightest that holds them."""
    shares = level.totals(share)
    chosen = np.zeros(len(shares), np.bool_)
    chosen[level.codes[[table.rows[pod.node] for pod in placed]]] = True
    missing = 1 - 1e-9 - shares[chosen].sum()
    others = [code for code in np.argsort(-shares, kind="stable").tolist() if shares[code] and not chosen[code]]
    for position, code in enumerate(others):
        if missing <= 0:
            break
        if shares[code] >= missing:
            code = min((other for other in others[position:] if shares[other] >= missing), key=shares.__getitem__)
        chosen[code], missing = True, missing - shares[code]
    mask: Mask = chosen[level.codes]
    return mask


def present_domains(session: Session, rule: TopologyRule, pod: Pod, peers: Sequence[Pod]) -> dict[str, Mask]:
    """Return, by the level's name, the domains that a running member stays in when it is moved."""
    levels, rows = levels_for(session, rule), [session.table.rows[member.node] for member in (pod, *peers)]
    shared = [level for level in levels.preferred if (level.codes[rows] == level.codes[rows[0]]).all()]
    kept = [*shared[:1], levels.widest] if levels.is_required else (shared or levels.preferred)[:1]
    return {level.name: level.codes == level.codes[rows[0]] for level in kept}
