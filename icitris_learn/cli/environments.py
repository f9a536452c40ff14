"""The environments' short names on the command line."""


def get_env_id(name: str) -> str:
    from icitris_envs import ENV_IDS, InputError

    if name not in ENV_IDS:
        raise InputError(f"there is no environment {name!r}; choose {' or '.join(ENV_IDS)}")
    return ENV_IDS[name]
