_BASE_: [hddpg.yaml, ddpg-Pendulum-v1.yaml]
frame: HDDPG
