# Made from config/chart/files/crds/nodetopologies.yaml by `python -m scripts.render_chart`.
# berthd's own node report. `berthd agent` writes it; docs/numa.md describes it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodetopologies.berthd.io
spec:
  group: berthd.io
  scope: Cluster
  names: {kind: NodeTopology, listKind: NodeTopologyList, plural: nodetopologies, singular: nodetopology}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Policy, type: string, jsonPath: .spec.kubelet.topologyPolicy}
        - {name: Scope, type: string, jsonPath: .spec.kubelet.topologyScope}
        - {name: Free CPUs, type: string, jsonPath: .spec.freeCpus}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A node's NUMA zones, what is free in them, and its kubelet's settings. Named after the node.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              properties:
                kubelet:
                  # No enums here: a refused write would leave the old report standing, whereas berthd takes a node
                  # with a setting that it does not know out of aligned placement.
                  type: object
                  properties:
                    topologyPolicy: {type: string, description: "none, best-effort, restricted or single-numa-node."}
                    topologyScope: {type: string, description: container or pod.}
                    cpuPolicy: {type: string, description: none or static.}
                    memoryPolicy: {type: string, description: None or Static.}
                    options:
                      description: The CPU and topology manager options that are on.
                      type: array
                      items: {type: string}
                cpus:
                  type: array
                  items:
                    type: object
                    properties:
                      id: {type: integer}
                      core: {type: integer, description: Unique within its socket at least.}
                      socket: {type: integer}
                      zone: {type: integer}
                reservedCpus: {type: string, description: "A cpuset, such as 0-1,32-33."}
                freeCpus: {type: string, description: The CPUs that are neither reserved nor held.}
                zones:
                  type: array
                  items:
                    type: object
                    required: [id]
                    properties:
                      id: {type: integer}
                      memoryGroup:
                        description: The zones of the memory that is pinned on this one.
                        type: array
                        items: {type: integer}
                      distances:
                        description: To every zone, in order of id.
                        type: array
                        items: {type: integer}
                      resources:
                        description: Memory, hugepages and devices. A device's allocatable includes unhealthy ones.
                        type: object
                        additionalProperties:
                          type: object
                          required: [allocatable, free]
                          properties:
                            allocatable: {x-kubernetes-int-or-string: true}
                            free: {x-kubernetes-int-or-string: true}
                podUids:
                  description: The pods that these figures include. Absent if that is not known.
                  type: array
                  items: {type: string}
                podAllocations:
                  description: What each pod holds, so that berthd knows what it gives back.
                  type: array
                  items:
                    type: object
                    required: [uid]
                    properties:
                      uid: {type: string}
                      cpus: {type: string, description: "Of all its containers, init containers included."}
                      zones:
                        type: array
                        items:
                          type: object
                          required: [id]
                          properties:
                            id: {type: integer}
                            resources:
                              type: object
                              additionalProperties: {x-kubernetes-int-or-string: true}
                observedAt:
                  description: When the figures were read. An older report never replaces a newer one.
                  type: string
                  format: date-time
