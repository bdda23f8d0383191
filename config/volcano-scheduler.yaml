# Volcano's scheduler configuration (volcano-scheduler.conf), with berthd in place of its numa-aware plugin.
# See docs/extenders.md.
# Do not add gangpreempt or gangreclaim (Volcano 1.15): they choose victims without asking an extender.
actions: "enqueue, allocate, backfill, reclaim, preempt"
tiers:
- plugins:
  - name: priority
  - name: gang
  - name: conformance
  - name: extender  # last in the first tier, so that it has the last word on victims
    arguments:
      # Volcano sends no credential, so it needs the listener that berthd.toml has as an example.
      extender.urlPrefix: http://127.0.0.1:8717
      extender.httpTimeout: 5s
      # While berthd is down, pods are scheduled unchecked. With false, Volcano panics when prioritize fails.
      extender.ignorable: true
      extender.onSessionOpenVerb: onSessionOpen
      extender.onSessionCloseVerb: onSessionClose
      extender.predicateVerb: predicate
      extender.prioritizeVerb: prioritize
      extender.preemptableVerb: preemptable
      extender.reclaimableVerb: reclaimable
      # Volcano 1.13 and later; earlier versions ignore these two keys.
      extender.allocateFuncVerb: allocateFunc
      extender.deallocateFuncVerb: deallocateFunc
      # No jobReadyVerb: with `ignorable`, nothing would be bound while berthd is down.
# When berthd allows no victim, Volcano 1.11 and later asks the next tier afresh. So no plugin here may pick victims.
- plugins:
  - {name: drf, enablePreemptable: false, enableReclaimable: false}
  - name: predicates
  - {name: proportion, enablePreemptable: false, enableReclaimable: false}
  - name: nodeorder
