apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: widgets.types.example.com
spec:
  group: types.example.com
  scope: Cluster
  names: {kind: Widget, plural: widgets, shortNames: [wdg]}
  versions:
    - name: v1beta1
      served: true
      storage: false
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
        scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas}
      additionalPrinterColumns:
        - {name: Size, type: string, jsonPath: .spec.size}
      schema:
        openAPIV3Schema:
          description: A widget, très petit.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [class]
              x-kubernetes-validations:
                - {rule: "self.replicas < 10", message: too many}
              properties:
                class:
                  type: string
                  description: |
                    Which class to use.

                    One of two.
                  enum: [small, large]
                replicas: {type: integer, format: int32, minimum: 0, default: 1}
                enabled: {type: boolean, default: false}
                port: {x-kubernetes-int-or-string: true}
                size:
                  x-kubernetes-int-or-string: true
                  pattern: ^[0-9]+([KMGTPE]i|[mk])?$
                since: {type: string, format: date-time}
                caBundle: {type: string, format: byte}
                extra: {type: object, x-kubernetes-preserve-unknown-fields: true}
                anything: {x-kubernetes-preserve-unknown-fields: true}
                weights:
                  type: object
                  additionalProperties: {type: number}
                peerIPs:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [ip, protocol]
                  items:
                    type: object
                    required: [ip]
                    properties:
                      ip: {type: string}
                      protocol: {type: string, default: TCP}
            status:
              type: object
              properties:
                replicas: {type: integer}
