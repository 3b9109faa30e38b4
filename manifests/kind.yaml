# The cluster of `make test-kind`. The ports are those of kind-servers.yaml; kind picks free ones
# on the host.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
    image: kindest/node:v1.34.3
    extraPortMappings:
      - {containerPort: 30687, listenAddress: 127.0.0.1}
      - {containerPort: 30672, listenAddress: 127.0.0.1}
