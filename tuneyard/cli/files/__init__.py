"""The YAML files of `tuneyard train` and `tuneyard export`, in our dialect and in the flat one."""
