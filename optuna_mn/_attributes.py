"""The keys of the attributes that we store.

The format is in ``docs/reference/stored-format.md``.
"""

# A trial's user attributes.
FAILURE_ATTR = "optuna_mn:failure"
STOPPED_ATTR = "optuna_mn:stopped"

# A trial's system attributes that Optuna defines.
FIRST_ATTEMPT_ATTR = "failed_trial"
FIXED_PARAMS_ATTR = "fixed_params"
GRID_POINT_ATTR = "grid_id"
HISTORY_ATTR = "retry_history"

# A trial's system attributes of our own.
CHECKPOINT_ATTR = "optuna_mn:checkpoint"
CHECKPOINT_ROOT_ATTR = "optuna_mn:checkpoint_root"
CODE_ATTR = "optuna_mn:code"
DIED_ATTR = "optuna_mn:died"
FIRST_ATTR = "optuna_mn:first"
GROW_TO_ATTR = "optuna_mn:grow_to"
HEARTBEAT_ATTR = "optuna_mn:heartbeat"
HELD_ATTR = "optuna_mn:held_by"
JUDGED_ATTR = "optuna_mn:judged"
LEARNED_ATTR = "optuna_mn:learned"
PLACEMENT_ATTR = "optuna_mn:placement"
PLAN_ATTR = "optuna_mn:plan"
PRINTED_ATTR = "optuna_mn:printed"
REPLACED_ATTR = "optuna_mn:replaced"
RESUMED_ATTR = "optuna_mn:resumed"
REWROTE_ATTR = "optuna_mn:rewrote"
RUN_ATTR = "optuna_mn:run"
SAVED_ATTR = "optuna_mn:result_of"
SECONDS_ATTR = "optuna_mn:seconds"
SEED_ATTR = "optuna_mn:seed"
UNREPORTED_ATTR = "optuna_mn:unreported"
# Those that no longer hold once a retry has had to start afresh. Some are prefixes.
OF_TRAINING = (
    CHECKPOINT_ROOT_ATTR,
    CODE_ATTR,
    JUDGED_ATTR,
    PRINTED_ATTR,
    REPLACED_ATTR,
    SECONDS_ATTR,
    UNREPORTED_ATTR,
)

# A study's system attributes.
FINALISTS_ATTR = "optuna_mn:finalists"
HASH_ATTR = "optuna_mn:command_hash"
HOME_ATTR = "optuna_mn:home"
LINES_ATTR = "optuna_mn:lines"
LOGS_ATTR = "optuna_mn:logs"
COMMAND_ATTR = "optuna_mn:command"
READING_ATTR = "optuna_mn:reading"
REGISTRY_ATTR = "optuna_mn:live"
RESULT_ATTR = "optuna_mn:result"
SECOND_RESULT_ATTR = "optuna_mn:second_result"
TOKEN_ATTR = "optuna_mn:id"
