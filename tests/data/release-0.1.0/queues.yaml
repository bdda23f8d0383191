partitions:
- name: default
  placementrules: [{name: provided}]
  queues:
  - name: root
    queues:
    - name: default
    - {name: research, resources: {guaranteed: {vcore: "4"}}}
    - {name: search, resources: {guaranteed: {vcore: "4"}, max: {vcore: "6"}}, properties: {preemption.delay: 1ms}}
