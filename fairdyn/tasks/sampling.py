"""Deterministic assignment of clusters to splits, and the sample of clusters that `--limit` takes."""

import hashlib

import polars as pl


def assign_splits(items: pl.DataFrame) -> pl.DataFrame:
    """Add `split`, which depends only on a hash of each cluster's name."""
    splits = {
        cluster: "test" if hashlib.sha256(cluster.encode()).digest()[0] % 2 else "dev"
        for cluster in items["cluster"].unique()
    }
    return items.with_columns(split=pl.col("cluster").replace_strict(splits))


def assign_balanced_splits(items: pl.DataFrame) -> pl.DataFrame:
    """Add `split` by alternating over the clusters in hash order, so that even two clusters fill both splits."""
    clusters = sorted(items["cluster"].unique(), key=lambda cluster: _hash_cluster("split", cluster))
    splits = {cluster: "dev" if index % 2 else "test" for index, cluster in enumerate(clusters)}
    return items.with_columns(split=pl.col("cluster").replace_strict(splits))


def sample_clusters(items: pl.DataFrame, strata: pl.Series, limit: int, per_split: bool) -> pl.DataFrame:
    """Return the items of `limit` clusters, in their original order.

    The sample is a prefix of one fixed ordering, so a smaller limit gives a subset of a larger one. Every stratum
    gets one cluster before any gets a second; after that, strata and splits are sampled in proportion to their sizes.

    Args:
        items: Items with `cluster` and `split`.
        strata: Each item's stratum. A cluster that spans several strata is assigned to the smallest.
        limit: The number of clusters.
        per_split: Whether `limit` applies to each split separately.
    """
    clusters = (
        items.select("cluster", "split", stratum=strata)
        .sort(pl.len().over("stratum"), "stratum", "split")
        .unique("cluster", keep="first")
    )
    hashes = [_hash_cluster("limit", cluster) for cluster in clusters["cluster"]]
    clusters = clusters.with_columns(hash=pl.Series(hashes))
    partitions = clusters.partition_by("split") if per_split else [clusters]
    sampled = pl.concat(_order_clusters(partition).head(limit) for partition in partitions)
    return items.join(sampled, on="cluster", how="semi", maintain_order="left")


def _order_clusters(clusters: pl.DataFrame) -> pl.DataFrame:
    """Interleave the splits within each stratum, and then the strata."""
    # Strata start alternately in dev and in test, so that a sample of one cluster per stratum covers both splits.
    starts_in_test = pl.col("stratum").rank("dense") % 2 == 0
    is_second_split = (pl.col("split") == "test") != starts_in_test
    by_split = clusters.sort("hash").sort(_compute_quantile("stratum", "split"), is_second_split, "hash")
    return by_split.sort(_compute_quantile("stratum"), "stratum")


def _compute_quantile(*columns: str) -> pl.Expr:
    """Each row's zero-based index in its partition over the partition's size (Adams's apportionment method)."""
    return (pl.int_range(pl.len()) / pl.len()).over(columns)


def _hash_cluster(salt: str, cluster: str) -> str:
    return hashlib.sha256(f"{salt}/{cluster}".encode()).hexdigest()
