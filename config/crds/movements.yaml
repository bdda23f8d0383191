# Made from config/chart/files/crds/movements.yaml by `python -m scripts.render_chart`.
# berthd writes one Movement before it evicts a pod to move it. Without this definition it moves nothing.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: movements.berthd.io
spec:
  group: berthd.io
  names: {kind: Movement, listKind: MovementList, plural: movements, singular: movement}
  scope: Cluster
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Policy, type: string, jsonPath: .spec.policy}
    - {name: Namespace, type: string, jsonPath: .spec.pod.namespace}
    - {name: Pod, type: string, jsonPath: .spec.pod.name}
    - {name: From, type: string, jsonPath: .spec.from}
    - {name: To, type: string, jsonPath: .spec.to}
    - {name: Phase, type: string, jsonPath: .status.phase}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    - {name: Reason, type: string, jsonPath: .spec.reason, priority: 1}
    - {name: Message, type: string, jsonPath: .status.message, priority: 1}
    # There is no status subresource, so that one write records a move together with its deadline.
    schema:
      openAPIV3Schema:
        description: berthd's record of one pod's move. Creating one moves nothing.
        type: object
        required: [spec, status]
        properties:
          spec:
            type: object
            required: [policy, plan, pod, owner, from, to]
            properties:
              policy: {type: string, description: The name of the rescheduling policy.}
              plan: {type: string, description: Shared by the Movements of one run.}
              pod:
                description: The pod that is evicted.
                type: object
                required: [namespace, name, uid]
                properties: {namespace: {type: string}, name: {type: string}, uid: {type: string}}
              podLabels:
                description: The pod's labels, for throttles.
                type: object
                additionalProperties: {type: string}
              owner:
                description: The controller whose next pod gets the held room.
                type: object
                required: [kind, name, uid]
                properties: {kind: {type: string}, name: {type: string}, uid: {type: string}}
              from: {type: string, description: The node that the pod leaves.}
              to: {type: string, description: The node on which room is held.}
              reason: {type: string, description: What the move gains.}
              emptiesSource: {type: boolean, description: The node that the pod leaves scores last for a time.}
              makesRoomFor:
                description: The pending pod that the move is for.
                type: object
                required: [namespace, name, uid]
                properties: {namespace: {type: string}, name: {type: string}, uid: {type: string}}
          status:
            type: object
            required: [phase, startedAt, deadline]
            properties:
              phase: {type: string, enum: [Evicting, Evicted, Succeeded, Misplaced, Failed, Cancelled]}
              message: {type: string}
              startedAt: {type: string, format: date-time}
              deadline: {type: string, format: date-time, description: The move fails if it has not ended by then.}
              finishedAt: {type: string, format: date-time}
              replacement:
                type: object
                required: [namespace, name, uid]
                properties: {namespace: {type: string}, name: {type: string}, uid: {type: string}}
              landedOn: {type: string, description: The replacement's node.}
