# The demo's queues.
partitions:
- name: default
  placementrules: [{name: provided}]
  queues:
  - name: root
    queues:
    - name: default
    - name: research
      resources: {guaranteed: {vcore: "8"}}
    - name: search
      resources: {guaranteed: {vcore: "8"}, max: {vcore: "12"}}
      properties: {preemption.delay: 1ms}
