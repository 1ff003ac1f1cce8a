# For Python rewards: docker compose -f docker-compose.yml -f docker-compose.sandbox.yml up
# Docker's default profiles forbid the user namespace in which bubblewrap confines them.
x-allow-sandbox: &allow-sandbox
  security_opt: [seccomp=unconfined, apparmor=unconfined]

services:
  web: *allow-sandbox
  worker: *allow-sandbox
  worker-cpu: *allow-sandbox
