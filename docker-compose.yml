# A coordinator and four workers over mutual TLS: `docker compose up`.
# See docs/guides/deployment.md.
name: fedstride

x-container: &container
  image: fedstride:local
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  shm_size: 1g # DataLoader processes pass their batches through /dev/shm
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Bounded, or a revoked worker would keep `up` from ever ending.
  restart: on-failure:5

x-worker: &worker
  <<: *container
  command: [worker, --invite, /invitation/invitation]
  environment:
    FEDSTRIDE_TASK: ${FEDSTRIDE_TASK:-fedstride.tasks.digits:Digits}
    FEDSTRIDE_THREADS: ${FEDSTRIDE_THREADS:-1}
  depends_on:
    # Not service_healthy: a coordinator whose job is done exits before its first check.
    coordinator: {condition: service_started}

services:
  invite:
    <<: *container
    build: .
    entrypoint: [python, /opt/invite_sites.py, /state, /invitations, "coordinator:7600"]
    network_mode: none
    restart: "no"
    volumes:
      - coordinator:/state
      - invitation-1:/invitations/site-1
      - invitation-2:/invitations/site-2
      - invitation-3:/invitations/site-3
      - invitation-4:/invitations/site-4

  coordinator:
    <<: *container
    command: [coordinator, job.toml]
    environment:
      FEDSTRIDE_LISTEN: 0.0.0.0:7600
      FEDSTRIDE_ADVERTISE: coordinator:7600
      FEDSTRIDE_HEALTH: 127.0.0.1:7601
      FEDSTRIDE_SET: workers.count=4 ${FEDSTRIDE_SET:-}
      FEDSTRIDE_THREADS: ${FEDSTRIDE_THREADS:-1}
    healthcheck:
      test: [CMD, fedstride, health, "127.0.0.1:7601"]
      interval: 10s
      timeout: 10s
      start_period: 2m
    depends_on:
      invite: {condition: service_completed_successfully}
    volumes: ["coordinator:/state"]

  site-1:
    <<: *worker
    volumes: ["site-1:/state", "invitation-1:/invitation:ro"]
  site-2:
    <<: *worker
    volumes: ["site-2:/state", "invitation-2:/invitation:ro"]
  site-3:
    <<: *worker
    volumes: ["site-3:/state", "invitation-3:/invitation:ro"]
  site-4:
    <<: *worker
    volumes: ["site-4:/state", "invitation-4:/invitation:ro"]

volumes:
  coordinator:
  site-1:
  site-2:
  site-3:
  site-4:
  invitation-1:
  invitation-2:
  invitation-3:
  invitation-4:
