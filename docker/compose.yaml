# From the checkout: docker compose -f docker/compose.yaml up --build
name: optuna-mn

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  shm_size: 1gb
  volumes:
    - secrets:/secrets:ro

services:
  secrets:
    <<: *node
    command: secrets
    volumes:
      - secrets:/secrets

  db:
    image: postgres:17
    environment:
      POSTGRES_USER: optuna
      POSTGRES_PASSWORD_FILE: /secrets/password
    volumes:
      - secrets:/secrets:ro
      - studies:/var/lib/postgresql/data
    depends_on:
      secrets:
        condition: service_completed_successfully
    healthcheck:
      # Over TCP: while it initialises, the server answers on its socket only.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "optuna"]
      interval: 2s
      retries: 30

  node1:
    <<: *node
    hostname: node1
    command: search
    depends_on:
      db:
        condition: service_healthy
      node2:
        condition: service_started

  node2:
    <<: *node
    hostname: node2
    command: node
    depends_on:
      secrets:
        condition: service_completed_successfully

  dashboard:
    <<: *node
    command: dashboard
    # The tables do not exist until the search has begun.
    restart: on-failure
    ports:
      - 127.0.0.1:8080:8080
    depends_on:
      db:
        condition: service_healthy

volumes:
  secrets:
  studies:
