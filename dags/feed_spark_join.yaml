name: joined-ctr
data:
  derived:
    read: coalesce(seconds_read, 0) >= 10
    hour: hour(shown_at)
    article_on_platform: cross(article_id, platform)
  label: read
  filter: platform != "crawler"
  split: {by: shown_at, last: 1d}
  keep_negatives: 0.25
features:
  categorical: [user_id, article_id, platform, hour, article_on_platform]
model:
  hidden: [64, 32]
training:
  batch_size: 256
