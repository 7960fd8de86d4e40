name: demo-ctr
data:
  label: click
  user: user_id
features:
  categorical: [user_id, article_id]
  multi_valued: [topics]
  numeric: [age, article_hours]
model:
  kind: deepfm
  hidden: [128, 64]
training:
  batch_size: 1024
resources: {workers: 2}
