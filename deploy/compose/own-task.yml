# Adds your own task and data to docker-compose.yml. See docs/guides/deployment.md.
name: fedstride-own-task # so that its volumes are not the demo's

x-job: &job ${JOB_DIR:?set it to the folder with job.toml and the task file}:/job:ro
x-environment: &environment
  FEDSTRIDE_TASK: ${FEDSTRIDE_TASK:?set it to FILE:CLASS, as in task.py:MyTask}
  FEDSTRIDE_DATA: /data

services:
  coordinator:
    volumes: [*job]
  site-1:
    environment: *environment
    volumes: [*job, "${DATA_DIR:?set it to the folder that holds site-1 to site-4}/site-1:/data:ro"]
  site-2:
    environment: *environment
    volumes: [*job, "${DATA_DIR}/site-2:/data:ro"]
  site-3:
    environment: *environment
    volumes: [*job, "${DATA_DIR}/site-3:/data:ro"]
  site-4:
    environment: *environment
    volumes: [*job, "${DATA_DIR}/site-4:/data:ro"]
