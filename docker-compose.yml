# `make .env` writes the secrets; docs/deployment.md has the rest.
name: tuneyard

# The way out to the Hub and to stores. A name with no value is passed on only if it is set.
x-outside: &outside
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  SSL_CERT_FILE:
  HTTP_PROXY:
  HTTPS_PROXY:
  http_proxy:
  https_proxy:
  NO_PROXY: &no-proxy web,seaweedfs,localhost,127.0.0.1,${NO_PROXY:-${no_proxy:-}}
  no_proxy: *no-proxy

# Paths of the host. /dev/null stands in for one that is not set.
x-mounts:
  - &certificates ${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/mnt/no-certificates}:ro
  - &dataset-folder ${TUNEYARD_DATASETS:-/dev/null}:/mnt/datasets:ro
  - &model-folder ${TUNEYARD_MODELS:-/dev/null}:/mnt/models:ro

# `migrate` alone builds the image: services that build one tag at once can collide.
x-server: &server
  image: tuneyard-server
  pull_policy: never
  init: true
  restart: unless-stopped
  networks: [backend, fleet]
  volumes: [server-home:/var/lib/tuneyard, *certificates, *dataset-folder]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}
  environment: &server-environment
    <<: *outside
    DATABASE_URL: postgres://tuneyard:${POSTGRES_PASSWORD:?run make .env}@postgres:5432/tuneyard
    REDIS_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
    TUNEYARD_FLEET_BROKER_URL: &fleet-broker redis://:${FLEET_REDIS_PASSWORD:?run make .env}@fleet-redis:6379/0
    TUNEYARD_HOME: /var/lib/tuneyard
    TUNEYARD_ALIVE_FILE: /tmp/alive
    TUNEYARD_SECRET_KEY: ${TUNEYARD_SECRET_KEY:?run make .env}
    TUNEYARD_OLD_SECRET_KEYS: ${TUNEYARD_OLD_SECRET_KEYS:-}
    TUNEYARD_PUBLIC_URL: ${TUNEYARD_PUBLIC_URL:-http://localhost:8000}
    TUNEYARD_ALLOWED_HOSTS: web
    TUNEYARD_ALLOWED_ADDRESSES: ${TUNEYARD_ALLOWED_ADDRESSES:-}
    TUNEYARD_TRUSTED_PROXIES: ${TUNEYARD_TRUSTED_PROXIES:-}
    TUNEYARD_HSTS_SECONDS: ${TUNEYARD_HSTS_SECONDS:-}
    TUNEYARD_API_REQUESTS_PER_MINUTE: ${TUNEYARD_API_REQUESTS_PER_MINUTE:-}
    TUNEYARD_SIGN_IN_TRIES: ${TUNEYARD_SIGN_IN_TRIES:-}
    TUNEYARD_SMTP_URL:
    TUNEYARD_SMTP_USER:
    TUNEYARD_SMTP_PASSWORD:
    TUNEYARD_EMAIL_FROM:
    TUNEYARD_PASSWORDS:
    TUNEYARD_OIDC_ISSUER:
    TUNEYARD_OIDC_CLIENT_ID:
    TUNEYARD_OIDC_CLIENT_SECRET:
    TUNEYARD_OIDC_NAME:
    TUNEYARD_OIDC_SCOPES:
    TUNEYARD_OIDC_GROUPS:
    TUNEYARD_OIDC_GROUPS_CLAIM:
    TUNEYARD_OIDC_KEY_DAYS:
    TUNEYARD_METRICS_TOKEN: ${TUNEYARD_METRICS_TOKEN:-}
    TUNEYARD_LOG_FORMAT: ${TUNEYARD_LOG_FORMAT:-}
    TUNEYARD_STALL_SECONDS: ${TUNEYARD_STALL_SECONDS:-}
    TUNEYARD_MAX_FAILURES: ${TUNEYARD_MAX_FAILURES:-}
    TUNEYARD_IDLE_SECONDS: ${TUNEYARD_IDLE_SECONDS:-}
    TUNEYARD_POLL_SECONDS: ${TUNEYARD_POLL_SECONDS:-}
    TUNEYARD_CHAT_WAIT_SECONDS: ${TUNEYARD_CHAT_WAIT_SECONDS:-}
    TUNEYARD_LEASE_SECONDS: ${TUNEYARD_LEASE_SECONDS:-}
    TUNEYARD_TASK_PROCESSES:
    TUNEYARD_DATABASE_CONNECTIONS:
    TUNEYARD_SIGNED_URL_SECONDS:
    TUNEYARD_PART_MIB:
    TUNEYARD_DATASETS: ${TUNEYARD_DATASETS:+/mnt/datasets}
    TUNEYARD_REWARD_TRIALS: ${TUNEYARD_REWARD_TRIALS:-}
    TUNEYARD_UNSANDBOXED_REWARDS: ${TUNEYARD_UNSANDBOXED_REWARDS:-}

x-worker: &worker
  pull_policy: never
  build: {context: ., target: worker}
  init: true
  restart: unless-stopped
  # Not `backend`: a worker cannot reach the database or the server's broker.
  networks: [fleet]
  security_opt: [no-new-privileges=true]
  # Ranks exchange tensors through shared memory, and Docker gives 64 MB.
  shm_size: 16gb
  # Longer than TUNEYARD_STOP_SECONDS, in which running jobs save a checkpoint and upload it.
  stop_grace_period: 11m
  depends_on:
    web: {condition: service_healthy}
    fleet-redis: {condition: service_healthy}
  environment:
    <<: *outside
    WANDB_BASE_URL:
    WANDB_MODE:
    SWANLAB_API_HOST:
    SWANLAB_MODE:
    TUNEYARD_MODELS: ${TUNEYARD_MODELS:+/mnt/models}
    TUNEYARD_URL: http://web:8000
    TUNEYARD_WORKER_TOKEN: ${TUNEYARD_WORKER_TOKEN:?run make .env}
    TUNEYARD_FLEET_BROKER_URL: *fleet-broker
    TUNEYARD_REGION: ${TUNEYARD_REGION:-local}
    TUNEYARD_WORKER_HOME: /var/lib/tuneyard
    TUNEYARD_STOP_SECONDS: 600
    TUNEYARD_LOG_FORMAT: ${TUNEYARD_LOG_FORMAT:-}
    TUNEYARD_UNSANDBOXED_REWARDS: ${TUNEYARD_UNSANDBOXED_REWARDS:-}
    TUNEYARD_ALIVE_FILE: /tmp/alive
    HF_HOME: /var/cache/models
  healthcheck: &alive
    test: [CMD, sh, -c, 'test -n "$$(find /tmp/alive -mmin -2)"']
    interval: 30s
    start_period: 60s

# Nothing is saved: a message carries only an id, and a lost one is sent again.
x-redis: &redis
  image: redis:7.4-alpine
  restart: unless-stopped
  healthcheck:
    test: [CMD, sh, -c, "redis-cli ping | grep -q PONG"]
    interval: 5s

services:
  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    networks: [backend]
    shm_size: 256mb
    volumes: [postgres:/var/lib/postgresql/data]
    environment:
      POSTGRES_USER: tuneyard
      POSTGRES_DB: tuneyard
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tuneyard]
      interval: 5s
      start_period: 30s

  redis:
    <<: *redis
    networks: [backend]
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?run make .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}

  fleet-redis:
    <<: *redis
    networks: [fleet]
    command: [redis-server, --save, "", --requirepass, "${FLEET_REDIS_PASSWORD:?run make .env}"]
    environment:
      REDISCLI_AUTH: ${FLEET_REDIS_PASSWORD:?run make .env}

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    networks: [backend, fleet]
    ports: ["${TUNEYARD_BIND:-127.0.0.1}:8333:8333"]
    volumes: [seaweedfs:/data]
    # Only the S3 gateway listens outside the container: the master and the volume server ask for no credentials.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run make .env}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run make .env}
      # Without these, the filer serves every object to anyone.
      WEED_JWT_FILER_SIGNING_KEY: ${S3_SIGNING_KEY:?run make .env}
      WEED_JWT_FILER_SIGNING_READ_KEY: read-${S3_SIGNING_KEY:?run make .env}
      # The gateway's gRPC port, 18333, would take new identities from anyone, and no flag turns it off.
      # So it is told to demand mutual TLS, with no certificate and no authority: nothing can connect.
      WEED_GRPC_S3_CERT: /dev/null
      WEED_GRPC_S3_KEY: /dev/null
      WEED_GRPC_CA: /dev/null
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 30s

  migrate:
    <<: *server
    build: {context: ., target: server}
    restart: "no"
    command: [tuneyard, server, --role, migrate]
    depends_on:
      postgres: {condition: service_healthy}
      seaweedfs: {condition: service_healthy}
    environment:
      <<: *server-environment
      TUNEYARD_ADMIN_PASSWORD: ${TUNEYARD_ADMIN_PASSWORD:?run make .env}
      TUNEYARD_WORKER_TOKEN: ${TUNEYARD_WORKER_TOKEN:?run make .env}
      TUNEYARD_REGION: ${TUNEYARD_REGION:-local}
      TUNEYARD_S3_BUCKET: ${TUNEYARD_S3_BUCKET:-tuneyard}
      # Set and empty, it means AWS.
      TUNEYARD_S3_ENDPOINT: ${TUNEYARD_S3_ENDPOINT-http://seaweedfs:8333}
      TUNEYARD_S3_REGION:
      TUNEYARD_S3_WORKER_ENDPOINT: ${TUNEYARD_S3_WORKER_ENDPOINT:-}
      TUNEYARD_S3_BROWSER_ENDPOINT: ${TUNEYARD_S3_BROWSER_ENDPOINT:-${TUNEYARD_S3_ENDPOINT-http://localhost:8333}}
      TUNEYARD_S3_ACCESS_KEY: ${TUNEYARD_S3_ACCESS_KEY:-${S3_ACCESS_KEY:?run make .env}}
      TUNEYARD_S3_SECRET_KEY: ${TUNEYARD_S3_SECRET_KEY:-${S3_SECRET_KEY:?run make .env}}

  web:
    <<: *server
    command: [tuneyard, server, --role, web, --host, 0.0.0.0, --port, "8000"]
    ports: ["${TUNEYARD_BIND:-127.0.0.1}:8000:8000"]
    security_opt: [no-new-privileges=true]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      start_period: 30s

  tasks:
    <<: *server
    command: [tuneyard, server, --role, tasks]
    healthcheck: *alive

  scheduler:
    <<: *server
    command: [tuneyard, server, --role, scheduler]
    healthcheck: *alive

  worker:
    <<: *worker
    image: tuneyard-worker
    command: [tuneyard, worker, --name, gpu-1, --devices, gpu]
    volumes: [gpu-work:/var/lib/tuneyard, models:/var/cache/models, *certificates, *model-folder]
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # docker compose --profile cpu up --scale worker=0
  worker-cpu:
    <<: *worker
    image: tuneyard-worker-cpu
    profiles: [cpu]
    command: [tuneyard, worker, --name, cpu-1, --devices, cpu]
    volumes: [cpu-work:/var/lib/tuneyard, models:/var/cache/models, *certificates, *model-folder]

networks:
  backend: {}
  fleet: {}

volumes:
  postgres: {}
  seaweedfs: {}
  server-home: {}
  gpu-work: {}
  cpu-work: {}
  models: {}
