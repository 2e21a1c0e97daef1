"""The rules that all layouts share: how a folder's images get their labels, splits and groups. It knows no data set."""
