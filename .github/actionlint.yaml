# The labels in conftest_examples/fleet/.
self-hosted-runner:
  labels: [nvidia, ascend]
