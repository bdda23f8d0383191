apiVersion: v2
name: berthd
description: A scheduler that lets services, batch work and training jobs share machines.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # a projected token names its node from this version on
