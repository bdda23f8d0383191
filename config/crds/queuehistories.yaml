# Made from config/chart/files/crds/queuehistories.yaml by `python -m scripts.render_chart`.
# With `usage_half_life` under [queues], berthd keeps each queue's past use here, so that a new leader knows it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queuehistories.berthd.io
spec:
  group: berthd.io
  names: {kind: QueueHistory, listKind: QueueHistoryList, plural: queuehistories, singular: queuehistory}
  scope: Cluster
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Updated, type: date, jsonPath: .updatedAt}
    schema:
      openAPIV3Schema:
        description: What each queue has used. It is named after berthd's Lease. Deleting it forgives all past use.
        type: object
        required: [updatedAt]
        properties:
          updatedAt: {type: string, format: date-time}
          averageUse:
            description: By queue path and resource, a decaying average. cpu is in millicores, the rest in bytes or units.
            type: object
            additionalProperties:
              type: object
              additionalProperties: {type: number, minimum: 0}
