# A site on your own GPU hosts. Fill in the addresses and the SSH user, put the site file and its
# bundles in site/, and from the root of the checkout run:  ray up deploy/cluster.yaml
cluster_name: clearline
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS # holds the ledger; its GPUs are used too
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: clearline
  ssh_private_key: ~/.ssh/clearline # Ray copies it to the head, so use it for nothing else

file_mounts:
  ~/clearline/source/pyproject.toml: pyproject.toml
  ~/clearline/source/README.md: README.md
  ~/clearline/source/actors: actors
  # Not all of site/, or the head's state directory would be copied to the workers.
  ~/clearline/site/site.toml: site/site.toml
  ~/clearline/site/bundles: site/bundles

rsync_exclude: ["**/__pycache__"]

setup_commands:
  # To install from git instead, name "clearline[cuda] @ git+URL@TAG" and drop the source mounts.
  - python3 -m venv ~/clearline/venv && ~/clearline/venv/bin/pip install "$HOME/clearline/source[cuda]"
  # `ray down` stops nothing unless it finds `ray`.
  - grep -qs clearline/venv ~/.bashrc || echo 'export PATH=~/clearline/venv/bin:$PATH' >> ~/.bashrc

head_start_ray_commands:
  - clearline stop --site ~/clearline/site/site.toml 2>/dev/null || true
  - ray stop
  # The second version of Ray's autoscaler starts no workers on hosts of your own.
  - >-
    unset RAY_CLOUD_INSTANCE_ID RAY_NODE_TYPE_NAME;
    RAY_enable_autoscaler_v2=0 python -m clearline.site.quiet_ray start --head --port=6379
    --node-ip-address="$(echo "$SSH_CONNECTION" | cut -d' ' -f3)"
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - clearline run ~/clearline/site/site.toml --address auto --detach

worker_start_ray_commands:
  - ray stop
  - python -m clearline.site.quiet_ray start --address="$RAY_HEAD_IP:6379"
